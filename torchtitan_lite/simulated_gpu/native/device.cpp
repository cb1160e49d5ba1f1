// A device named "cuda" for a torch that has no GPU. Python calls these functions through ctypes.
#include <ATen/native/transformers/attention.h>
#include <pthread.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include "collectives.h"

using namespace simulated;

namespace {
// DDP times its buckets with events of the driver.
struct NoTimer : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

void needs_gpu(const OperatorHandle& op, DispatchKeySet, Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "the operator ", op.operator_name(), ", which has no CPU kernel, needs a real GPU, ",
                              "and this rank has a simulated one. Turn that feature off for this test, or run the test on a GPU");
}

// torch warns when a kernel replaces another, as these do in a CUDA build.
struct IgnoreWarnings : WarningHandler {
  void process(const Warning&) override {}
};
}  // namespace

extern "C" {
void simulated_install() {
  // torch keeps its hooks in a constant that importing it has already set. Neither class has a field.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  SetAllocator(kCUDA, &memory, 255);
  impl::device_guard_impl_registry[static_cast<size_t>(kCUDA)].store(new Guard);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&choose_attention);
  c10d::TimerRegistry()->Register(kCUDA, [](Device) { return std::make_unique<NoTimer>(); }, REGISTRY_PREFERRED);
  pthread_atfork(nullptr, nullptr, [] { forked_after_start = count_at_start >= 0; });
}

// `kernel` is an index into `Kernel` of operators.py.
void simulated_serve(const char* space, const char* name, const char* key, int kernel) {
  using torch::CppFunction;
  static constexpr CppFunction (*kernels[])() = {
      &CppFunction::makeFromBoxedFunction<&run_on_host>, &CppFunction::makeFromBoxedFunction<&run_as_it_is>,
      &CppFunction::makeFromBoxedFunction<&set_storage>, &CppFunction::makeFromBoxedFunction<&run_collective>,
      &CppFunction::makeFromBoxedFunction<&needs_gpu>};
  IgnoreWarnings ignore;
  WarningUtils::WarningHandlerGuard guard(&ignore);
  (new torch::Library(torch::Library::IMPL, space, parseDispatchKey(key), __FILE__, __LINE__))->impl(name, kernels[kernel]());
}

int simulated_count() { return device_count(); }
void simulated_start() { count_at_start = device_count(); }
bool simulated_is_bad_fork() { return forked_after_start; }
int simulated_current() { return current_device; }
void simulated_select(int device) { current_device = device; }

void simulated_set_default(GeneratorImpl* generator) {
  generator->seed();
  default_generators[generator->device().index()] = at::Generator(intrusive_ptr<GeneratorImpl>::reclaim_copy(generator));
}

void simulated_resize(StorageImpl* storage, size_t bytes) {
  auto data = Memory::allocate_on(storage->device(), bytes);
  if (auto kept = std::min(bytes, storage->nbytes())) memory.copy_data(data.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(bytes);
}
}
