// Tensor.copy_ to, from and between GPUs. It blocks the host where a real copy does.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDAGuard.h>

#include "aten/tensors.h"
#include "cuda/device.h"
#include "cuda/streams.h"

namespace simulator {
inline bool is_pageable(const Tensor& tensor) { return tensor.is_cpu() && is_pageable(tensor.const_data_ptr()); }

// Without the tensor's Python object, which a stream's thread could drop only with the GIL.
inline Tensor plain_view(const Tensor& tensor) { return tensor.is_cuda() ? cpu_view(tensor) : tensor.tensor_data(); }

inline void copy_on_cpu(Tensor target, const Tensor& source) {
  c10::InferenceMode without_autograd;
  if (target.is_conj() || target.is_neg() || source.is_conj() || source.is_neg()) {
    target.copy_(source);
    return;
  }
  // Straight to the kernel, since the caller's own dispatch has already counted this write in the tensor's version.
  at::_ops::copy_::redispatch(c10::DispatchKeySet(c10::DispatchKey::CPU), target, source, false);
}

inline Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  if (target.numel() == 0) return target;
  c10::cuda::CUDAGuard guard((source.is_cuda() ? source : target).device());
  C10_CUDA_CHECK(sticky_error());
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  // A real copy between two GPUs orders their streams with events. Waiting for both has the same result.
  bool is_between_gpus = target.is_cuda() && source.is_cuda() && target.device() != source.device();
  bool involves_host = target.is_cuda() != source.is_cuda();
  bool blocks = is_between_gpus || (involves_host && (!non_blocking || is_pageable(target)));
  if (blocks) {
    if (is_between_gpus) drain(c10::cuda::getCurrentCUDAStream(target.get_device()));
    C10_CUDA_CHECK(cudaStreamSynchronize(stream));
  }
  if (blocks || is_idle(stream)) {
    copy_on_cpu(plain_view(target), plain_view(source));
    return target;
  }
  // The program may overwrite a pageable source as soon as this returns.
  Tensor staged = is_pageable(source) ? plain_view(source).clone() : plain_view(source);
  enqueue(stream, [view = plain_view(target), staged] {
    try {
      copy_on_cpu(view, staged);
    } catch (const c10::Error& error) {
      fail_device(error.what_without_backtrace());
    }
  });
  return target;
}
}  // namespace simulator
