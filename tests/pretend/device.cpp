// What only C++ can give a PrivateUse1 back end: memory, the current device and stream, and empty().
// Its memory is the host's. operators.py has everything else.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

namespace {
using namespace c10;
constexpr auto kType = DeviceType::PrivateUse1;
thread_local DeviceIndex current = 0;
thread_local StreamId streams[2] = {0, 0};
std::atomic<StreamId> last_stream{0};
std::mutex lock;
std::map<const char*, size_t> pinned;
void (*on_wait)() = nullptr;
}  // namespace

extern "C" {
int64_t bytes_allocated = 0;

void call_on_wait(void (*callback)()) { on_wait = callback; }

void pin(const char* start, size_t size) {
  std::lock_guard<std::mutex> held(lock);
  if (size) pinned[start] = size; else pinned.erase(start);
}
}

namespace {
// New memory is garbage, so that reading it before it is written shows.
void* garbage(size_t size) {
  return size ? std::memset(alloc_cpu(size), 0x7F, std::min<size_t>(size, 1 << 24)) : nullptr;
}

struct DeviceMemory : Allocator {
  DataPtr allocate(size_t size) override {
    bytes_allocated += size;
    void* data = garbage(size);
    return {data, data, &free_cpu, Device(kType, current)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
} device_memory;

struct PinnedMemory : DeviceMemory {
  DataPtr allocate(size_t size) override {
    void* data = garbage(size);
    pin(static_cast<char*>(data), size);
    return {data, data, [](void* p) { pin(static_cast<char*>(p), 0), free_cpu(p); }, Device(kCPU)};
  }
} pinned_memory;

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 2; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard<std::mutex> held(lock);
    auto after = pinned.upper_bound(static_cast<const char*>(data));
    return after != pinned.begin() && data < std::prev(after)->first + std::prev(after)->second;
  }
};

struct Guard : impl::DeviceGuardImplInterface {
  static DeviceIndex index(Device d) { return d.has_index() ? d.index() : current; }
  DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return 2; }
  Device getDevice() const override { return Device(kType, current); }
  void setDevice(Device d) const override { current = index(d); }
  void uncheckedSetDevice(Device d) const noexcept override { current = index(d); }
  Device exchangeDevice(Device d) const override { return Device(kType, std::exchange(current, index(d))); }
  Stream of(Device d, StreamId id) const { return Stream(Stream::UNSAFE, Device(kType, index(d)), id); }
  Stream getStream(Device d) const override { return of(d, streams[index(d)]); }
  Stream getDefaultStream(Device d) const override { return of(d, 0); }
  Stream getNewStream(Device d, int) const override { return of(d, ++last_stream); }
  Stream exchangeStream(Stream s) const override {
    return of(s.device(), std::exchange(streams[s.device_index()], s.id()));
  }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeStream(const Stream&) const override { on_wait(); }
  void synchronizeEvent(void*) const override { on_wait(); }
  void synchronizeDevice(const DeviceIndex) const override { on_wait(); }
};

constexpr DispatchKeySet kKeys(DispatchKey::PrivateUse1);

at::Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>,
                 std::optional<Device> device, std::optional<bool>, std::optional<MemoryFormat> format) {
  DeviceGuard on(*device);
  return at::detail::empty_generic(size, &device_memory, kKeys, dtype_or_default(dtype), format);
}

at::Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype,
                         std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  DeviceGuard on(*device);
  return at::detail::empty_strided_generic(size, stride, &device_memory, kKeys, dtype_or_default(dtype));
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
REGISTER_ALLOCATOR(kType, &device_memory);
const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);
}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
}
