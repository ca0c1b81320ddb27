// Tells a CPU build of torch that it has one CUDA device, without which autograd refuses CUDA tensors.
// These are torch's private headers, so a new torch may need changes here.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>

namespace {

struct BuiltWithCUDA : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return false; }
  void init() const override {}
};

}  // namespace

extern "C" void add_cuda_device() {
  static c10::impl::FakeGuardImpl<c10::DeviceType::CUDA> streams;
  c10::impl::registerDeviceGuard(c10::DeviceType::CUDA, &streams);
  // Torch looks its hooks up once, on import, so the registry comes too late.
  void* hooks = const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks());
  new (hooks) BuiltWithCUDA;
}
