// What torch asks of a driver: devices, memory, streams, events and generators.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <sstream>

namespace simulated {
using namespace c10;
using at::Tensor;

constexpr int MOST_DEVICES = 64;
inline thread_local DeviceIndex current_device = 0;
inline int count_at_start = -1;
inline bool forked_after_start = false;

void wait_for_collectives();

// As CUDA does, stop at the first entry that is no device, and ignore changes once the driver has started.
inline DeviceIndex device_count() {
  if (count_at_start >= 0) return count_at_start;
  const char *installed = getenv("TITAN_TEST_CUDA_DEVICES"), *visible = getenv("CUDA_VISIBLE_DEVICES");
  int total = std::min(installed ? atoi(installed) : 1, MOST_DEVICES), id;
  if (!visible) return total;
  std::set<int> ids;
  std::istringstream entries(visible);
  for (char comma; entries >> id && id >= 0 && id < total; entries >> comma) ids.insert(id);
  return ids.size();
}

inline Device resolved(Device device) {
  TORCH_CHECK(!forked_after_start, "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, ",
              "you must use the 'spawn' start method");
  TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
  return device.has_index() ? device : Device(kCUDA, current_device);
}

// A device pointer is a host pointer with this bit set, so host code that reads it crashes, as on a GPU.
constexpr uintptr_t DEVICE_BIT = uintptr_t{1} << 52;
inline void* device_pointer(const void* host) { return host ? (void*)((uintptr_t)host | DEVICE_BIT) : nullptr; }
inline void* host_pointer(const void* device) { return (void*)((uintptr_t)device & ~DEVICE_BIT); }

struct Memory : DeviceAllocator {
  // A device allocation is a CPU storage. A collective that still runs holds that storage, and so keeps it valid.
  struct Block {
    Storage host;
    DeviceIndex device;
    size_t bytes;
  };
  static inline std::mutex lock;
  static inline CachingAllocator::Stat allocated[MOST_DEVICES];

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    if (forked_after_start) return;  // Another thread may have held the lock at the fork.
    std::lock_guard guard(lock);
    allocated[block->device].decrease(block->bytes);
  }
  static DataPtr adopt(const Storage& host, Device device) {
    std::lock_guard guard(lock);
    allocated[device.index()].increase(host.nbytes());
    return {device_pointer(host.data()), new Block{host, device.index(), host.nbytes()}, &release, device};
  }
  static Storage host_storage(const Storage& storage) {
    if (auto* block = storage.data_ptr().cast_context<Block>(&release)) return block->host;
    // DLPack and slices of a storage point into another allocation.
    DataPtr alias(host_pointer(storage.mutable_data()), new Storage(storage),
                  [](void* held) { delete static_cast<Storage*>(held); }, kCPU);
    return Storage({}, storage.nbytes(), std::move(alias), GetDefaultCPUAllocator(), false);
  }
  static DataPtr allocate_on(Device device, size_t bytes) {
    return adopt(Storage({}, bytes, GetDefaultCPUAllocator(), true), device);
  }

  DataPtr allocate(size_t bytes) override { return allocate_on(resolved(kCUDA), bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(host_pointer(to), host_pointer(from), bytes);
  }
  bool initialized() override { return count_at_start >= 0; }
  void emptyCache(MempoolId_t) override {}
  void recordStream(const DataPtr&, Stream) override {}
  CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    std::lock_guard guard(lock);
    CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = stats.active_bytes[0] = stats.requested_bytes[0] =
        allocated[device];
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex device) override {
    std::lock_guard guard(lock);
    allocated[device].reset_accumulated();
  }
  void resetPeakStats(DeviceIndex device) override {
    std::lock_guard guard(lock);
    allocated[device].reset_peak();
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override {
    int64_t total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    return {std::max<int64_t>(total - allocated[device].current, 0), total};
  }
};

struct PinnedMemory : Allocator {
  static inline std::mutex lock;
  static inline auto& sizes = *new std::map<const char*, size_t>;

  static void release(void* data) {
    if (forked_after_start) return;
    std::lock_guard guard(lock);
    sizes.erase(static_cast<char*>(data));
    free_cpu(data);
  }
  static bool holds(const char* data) {
    if (forked_after_start) return false;
    std::lock_guard guard(lock);
    auto next = sizes.upper_bound(data);
    return next != sizes.begin() && data < std::prev(next)->first + std::prev(next)->second;
  }
  DataPtr allocate(size_t bytes) override {
    resolved(kCUDA);
    void* data = alloc_cpu(bytes);
    std::lock_guard guard(lock);
    sizes[static_cast<char*>(data)] = bytes;
    return {data, data, &release, kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

// Never destroyed, since tensors are freed until the process ends.
inline auto& memory = *new Memory;
inline auto& pinned_memory = *new PinnedMemory;

// An operator is done when its call returns, so a stream is only an id, and an event only a time.
struct Guard : impl::DeviceGuardImplInterface {
  using Clock = std::chrono::steady_clock;
  static inline thread_local StreamId current_streams[MOST_DEVICES];
  static inline std::atomic<StreamId> streams_made;

  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return Device(kCUDA, current_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(resolved(device)); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override {
    device = resolved(device);
    return Stream(Stream::UNSAFE, device, current_streams[device.index()]);
  }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, resolved(device)); }
  Stream getNewStream(Device device, int) const override {
    return Stream(Stream::UNSAFE, resolved(device), ++streams_made);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    auto id = std::exchange(current_streams[stream.device_index()], stream.id());
    return Stream(Stream::UNSAFE, stream.device(), id);
  }
  void* getStreamNativeHandle(const Stream stream) const override { return (void*)stream.id(); }
  void record(void** event, const Stream&, const DeviceIndex, const EventFlag) const override {
    *event = (void*)std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
  }
  double elapsedTime(void* start, void* end, const DeviceIndex) const override {
    return ((int64_t)end - (int64_t)start) / 1e6;
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override { wait_for_collectives(); }
};

// Its state is a seed and an offset, as Philox's is. DTensor moves the offset, and checkpoints from GPUs hold both.
struct Generator : GeneratorImpl {
  struct State {
    uint64_t seed = default_rng_seed_val, offset = 0;
  };
  std::shared_ptr<State> state;

  explicit Generator(DeviceIndex device, std::shared_ptr<State> state = std::make_shared<State>())
      : GeneratorImpl(Device(kCUDA, device), DispatchKeySet()), state(std::move(state)) {}

  // The CPU generator for one operator. It reads 32 bits of its seed, so the offset is mixed in with SplitMix64.
  at::Generator next() {
    std::lock_guard guard(mutex_);
    auto mix = [](uint64_t x) {
      x += 0x9e3779b97f4a7c15;
      x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
      x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
      return x ^ (x >> 31);
    };
    state->offset += 4;
    return at::detail::createCPUGenerator(mix(mix(state->seed) + state->offset));
  }
  void set_current_seed(uint64_t seed) override { *state = {seed, 0}; }
  uint64_t current_seed() const override { return state->seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state->seed;
  }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state->offset = offset;
  }
  uint64_t get_offset() const override { return state->offset; }
  void set_state(const TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    memcpy(state.get(), bytes.data(), sizeof(State));
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    Storage storage({}, sizeof(State), GetDefaultCPUAllocator(), true);
    memcpy(storage.mutable_data(), state.get(), sizeof(State));
    auto bytes = make_intrusive<TensorImpl>(std::move(storage), DispatchKey::CPU, scalarTypeToTypeMeta(kByte));
    bytes->set_sizes_contiguous({sizeof(State)});
    return bytes;
  }
  void graphsafe_set_state(const intrusive_ptr<GeneratorImpl>& other) override {
    auto* source = dynamic_cast<Generator*>(other.get());
    TORCH_CHECK(source, "Expected a CUDA Generator");
    state = source->state;
  }
  intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return make_intrusive<Generator>(device().index(), state);
  }
  GeneratorImpl* clone_impl() const override {
    return new Generator(device().index(), std::make_shared<State>(*state));
  }
};

// Python makes them as the driver starts, so that `torch.cuda.default_generators` holds the same objects.
inline auto* default_generators = new at::Generator[MOST_DEVICES];

inline const at::Generator& default_generator(DeviceIndex device) {
  auto& generator = default_generators[resolved(Device(kCUDA, device)).index()];
  TORCH_CHECK(generator.defined(), "CUDA is not initialized");
  return generator;
}

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  bool hasCUDA() const override { return device_count() > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return count_at_start >= 0; }
  DeviceIndex deviceCount() const override { return device_count(); }
  int getNumGPUs() const override { return device_count(); }
  DeviceIndex current_device() const override { return simulated::current_device; }
  DeviceIndex getCurrentDevice() const override { return simulated::current_device; }
  Device getDeviceFromPtr(void*) const override { return resolved(kCUDA); }
  void deviceSynchronize(DeviceIndex) const override { wait_for_collectives(); }
  Allocator* getCUDADeviceAllocator() const override { return &memory; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(static_cast<const char*>(data)); }
  const at::Generator& getDefaultGenerator(DeviceIndex device) const override { return default_generator(device); }
  at::Generator getNewGenerator(DeviceIndex device) const override { return at::make_generator<Generator>(device); }
  std::string showConfig() const override { return "  - Simulated CUDA devices\n"; }
  // Convolutions and batch norm read these before they ask whether there is a cuDNN.
  long versionCuDNN() const override { return 0; }
  long versionRuntimeCuDNN() const override { return 0; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
};
}  // namespace simulated
