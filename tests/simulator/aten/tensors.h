// Handing CUDA tensors to CPU kernels.
#pragma once
#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>

#include <functional>
#include <vector>

#include "cuda/memory.h"

namespace simulator {
using at::Tensor;
using torch::jit::Stack;
using TensorFunction = std::function<Tensor(const Tensor&)>;

// A CPU tensor on the same bytes. Like a kernel's pointer, it does not keep them allocated.
inline Tensor cpu_view(const Tensor& tensor) {
  auto options = at::TensorOptions(tensor.dtype());
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
  Tensor view = at::from_blob(backing_of(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(), options);
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

inline Tensor empty_like_on(c10::Device device, const Tensor& tensor) {
  return at::empty_strided(tensor.sizes(), tensor.strides(), at::TensorOptions(tensor.dtype()).device(device));
}

// Applies `function` to each tensor of an argument or a result.
inline c10::IValue map_tensors(const c10::IValue& value, const TensorFunction& function) {
  if (value.isTensor() && value.toTensor().defined()) return function(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const auto& item : value.toListRef()) list.push_back(map_tensors(item, function));
  return list;
}

inline Stack map_tensors(Stack values, const TensorFunction& function) {
  for (auto& value : values) value = map_tensors(value, function);
  return values;
}

inline std::vector<Tensor> tensors_in(const Stack& values) {
  std::vector<Tensor> tensors;
  map_tensors(values, [&](const Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}
}  // namespace simulator
