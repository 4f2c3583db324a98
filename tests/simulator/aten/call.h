// One call of a CUDA operator, which its CPU kernel runs in stream order.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <optional>
#include <string_view>

#include "aten/tensors.h"
#include "cuda/device.h"
#include "cuda/streams.h"

namespace simulator {
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack arguments)
      : op_(op),
        arguments_(std::move(arguments)),
        guard_(common_device()),
        stream_(c10::cuda::getCurrentCUDAStream()) {}

  // Behind a busy stream the host does not wait, unless only the CPU kernel can tell the shapes of the results.
  Stack run() {
    C10_CUDA_CHECK(sticky_error());
    if (blocks_a_real_host()) count_host_wait();
    std::optional<Stack> results;
    if (!is_idle(stream_) && can_run_later()) results = empty_results();
    if (results) {
      run_later(*results);
    } else {
      results = run_now();
    }
    return is_in_place() ? returned_arguments() : *results;
  }

 private:
  static Stack dispatch(const c10::OperatorHandle& op, c10::DispatchKey key, Stack values) {
    c10::InferenceMode without_autograd;
    op.redispatchBoxed(c10::DispatchKeySet(key), &values);
    return values;
  }

  static void fill(const std::vector<Tensor>& targets, const std::vector<Tensor>& sources) {
    c10::InferenceMode without_autograd;
    for (size_t index = 0; index < targets.size(); ++index) targets[index].copy_(sources[index]);
  }

  const std::string& name() const { return op_.schema().name(); }

  c10::Device common_device() const {
    bool takes_cpu_tensors = name().find("index") != std::string::npos || name().starts_with("aten::_foreach");
    std::optional<c10::Device> device;
    for (const Tensor& tensor : tensors_in(arguments_)) {
      if (tensor.is_cuda() && !device) device = tensor.device();
      bool fits = tensor.is_cuda() ? tensor.device() == device : takes_cpu_tensors || tensor.dim() == 0;
      TORCH_CHECK(fits, "Expected all tensors to be on the same device in ", name(), ", but found ", tensor.device());
    }
    for (const auto& argument : arguments_) {
      if (!device && argument.isDevice()) device = argument.toDevice();
    }
    return device.value_or(c10::Device(c10::kCUDA));
  }

  // Whether it returns nothing but its own arguments.
  bool is_in_place() const {
    return std::ranges::all_of(op_.schema().returns(), [](auto& result) { return result.alias_info() != nullptr; });
  }

  // Such as `equal` and `nonzero`. Indexing has the tag only for the sake of masks.
  bool blocks_a_real_host() const {
    return op_.hasTag(at::Tag::data_dependent_output) ||
           (op_.hasTag(at::Tag::dynamic_output_shape) && name() != "aten::index");
  }

  // The positions of the `out=` tensors that the kernel is to resize.
  std::vector<size_t> unsized_outputs() const {
    std::vector<size_t> positions;
    for (size_t index = 0; index < arguments_.size(); ++index) {
      bool is_empty = arguments_[index].isTensor() && arguments_[index].toTensor().numel() == 0;
      if (is_empty && op_.schema().arguments()[index].is_out()) positions.push_back(index);
    }
    return positions;
  }

  // Random numbers come from the CPU's generator, which must be used in the order of the program.
  bool can_run_later() const { return !op_.hasTag(at::Tag::nondeterministic_seeded) && unsized_outputs().empty(); }

  // A real kernel finds these in the data. The CPU kernel's other errors are raised by the host there too.
  bool is_device_side(const c10::Error& error) const {
    std::string_view message = error.msg();
    bool is_bad_index = message.find("out of ") != message.npos && !message.starts_with("Dimension");
    return is_bad_index || name() == "aten::_assert_async";
  }

  Stack arguments_for(c10::Device device, const TensorFunction& convert) const {
    Stack converted = map_tensors(arguments_, convert);
    for (auto& argument : converted) {
      if (argument.isDevice() && argument.toDevice().is_cuda()) argument = device;
      if (argument.isGenerator() && argument.toGenerator().device().is_cuda()) argument = c10::IValue();
    }
    return converted;
  }

  Stack cpu_arguments() const {
    return arguments_for(c10::kCPU, [](const Tensor& tensor) {
      if (tensor.is_cuda()) return cpu_view(tensor);
      // A launch takes a CPU tensor by value. A copy of a wrapped Python number would be promoted differently.
      return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
    });
  }

  Stack allocate_like(const Stack& values) const {
    return map_tensors(values, [&](const Tensor& tensor) { return empty_like_on(guard_.current_device(), tensor); });
  }

  // The results, not yet filled, if the operator's meta kernel knows their shapes.
  std::optional<Stack> empty_results() const {
    if (is_in_place()) return Stack();
    auto to_meta = [](const Tensor& tensor) { return tensor.is_cuda() ? empty_like_on(c10::kMeta, tensor) : tensor; };
    Stack shapes;
    try {
      shapes = dispatch(op_, c10::DispatchKey::Meta, arguments_for(c10::kMeta, to_meta));
    } catch (const std::exception&) {
      return std::nullopt;
    }
    auto has_no_value = [](auto& result) { return result.isTensor() || result.isTensorList() || result.isNone(); };
    if (!std::ranges::all_of(shapes, has_no_value)) return std::nullopt;
    return allocate_like(shapes);
  }

  void run_later(const Stack& results) const {
    enqueue(stream_, [op = op_, arguments = cpu_arguments(), targets = tensors_in(map_tensors(results, cpu_view))] {
      try {
        fill(targets, tensors_in(dispatch(op, c10::DispatchKey::CPU, arguments)));
      } catch (const c10::Error& error) {
        fail_device(error.what_without_backtrace());
      }
    });
  }

  Stack run_now() const {
    drain(stream_);
    C10_CUDA_CHECK(sticky_error());
    Stack arguments = cpu_arguments(), values;
    try {
      values = dispatch(op_, c10::DispatchKey::CPU, arguments);
    } catch (const c10::Error& error) {
      std::optional<Stack> results = is_device_side(error) ? empty_results() : std::nullopt;
      if (!results) throw;
      fail_device(error.what_without_backtrace());
      return *results;
    }
    for (size_t index : unsized_outputs()) {
      const Tensor& value = arguments[index].toTensor();
      fill({cpu_view(arguments_[index].toTensor().resize_(value.sizes()))}, {value});
    }
    if (is_in_place()) return {};
    Stack results = allocate_like(values);
    fill(tensors_in(map_tensors(results, cpu_view)), tensors_in(values));
    return results;
  }

  Stack returned_arguments() const {
    Stack results;
    for (const auto& result : op_.schema().returns()) {
      for (size_t index = 0; index < arguments_.size(); ++index) {
        const c10::AliasInfo* alias = op_.schema().arguments()[index].alias_info();
        if (alias && *alias == *result.alias_info()) results.push_back(arguments_[index]);
      }
    }
    return results;
  }

  c10::OperatorHandle op_;
  Stack arguments_;
  c10::cuda::CUDAGuard guard_;
  cudaStream_t stream_;
};
}  // namespace simulator
