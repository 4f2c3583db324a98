// Replaces torch's CUDA kernels as this library is loaded. It is one source file, since torch's headers compile slowly.
#include <ATen/Context.h>
#include <torch/library.h>

#include "aten/call.h"
#include "aten/copy.h"

namespace {
// The operators whose names begin so launch no kernel, and torch's own CUDA code for them works.
constexpr std::string_view WITHOUT_KERNEL[] = {
    "aten::_efficientzerotensor", "aten::_fused_sdp_choice", "aten::_local_scalar_dense", "aten::_pin_memory",
    "aten::_reshape_alias",       "aten::_resize_output",    "aten::empty",               "aten::is_pinned",
    "aten::is_set_to",            "aten::record_stream",     "aten::resize_",             "aten::set_",
};

bool returns_a_view(const c10::FunctionSchema& schema) {
  auto is_view = [](auto& result) { return result.alias_info() && !result.alias_info()->isWrite(); };
  return std::ranges::any_of(schema.returns(), is_view);
}

bool is_to_be_replaced(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  if (!name.starts_with("aten::") || returns_a_view(op.schema())) return false;
  if (std::ranges::any_of(WITHOUT_KERNEL, [&](auto prefix) { return name.starts_with(prefix); })) return false;
  return op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) &&
         op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU);
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  simulator::Call call(op, torch::jit::pop(*stack, op.schema().arguments().size()));
  for (auto& result : call.run()) stack->push_back(std::move(result));
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

[[gnu::constructor]] void replace_kernels() {
  // torch warns when a kernel is replaced.
  IgnoreWarnings ignore;
  c10::WarningUtils::WarningHandlerGuard guard(&ignore);
  // Never destroyed, which would bring the real kernels back.
  auto library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (op && is_to_be_replaced(*op)) {
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
    }
  }
  library->impl("copy_", simulator::copy);

  // These choose operators that have no CPU kernel.
  at::globalContext().setUserEnabledCuDNN(false);
  at::globalContext().setSDPUseCuDNN(false);
  at::globalContext().setSDPUseFlash(false);
  at::globalContext().setSDPUseMemEfficient(false);
}
}  // namespace
