// A second device for torch: host memory under another name, run by the CPU's operators.
// It has a GPU's habits, which plug_in.py lists.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <random>
#include <set>

namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);
const c10::DispatchKeySet kOnDevice(c10::DispatchKey::PrivateUse1), kOnHost(c10::DispatchKey::CPU);
constexpr int64_t kCapacity = int64_t{8} << 30;

std::atomic<bool> broken{false}, shuffles{false};

void check_not_broken() {
  TORCH_CHECK(!broken, "simulated error: device-side assert triggered");
}

// Memory

struct Memory final : c10::DeviceAllocator {
  struct Block { void* data; int64_t size; };
  static inline std::atomic<int64_t> used{0}, peak{0};

  static void release(void* context) {
    auto* block = static_cast<Block*>(context);
    used -= block->size;
    c10::free_cpu(block->data);
    delete block;
  }
  c10::DataPtr allocate(size_t size) override {
    TORCH_CHECK_WITH(OutOfMemoryError, used + int64_t(size) <= kCapacity, "simulated out of memory");
    auto* block = new Block{c10::alloc_cpu(size), int64_t(size)};
    peak = std::max<int64_t>(peak, used += size);
    return {block->data, block, &release, kDevice};
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = stats.reserved_bytes[0].current = used;
    stats.allocated_bytes[0].peak = stats.reserved_bytes[0].peak = peak;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override { peak = used.load(); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override { return {kCapacity - used, kCapacity}; }
};
Memory& memory = *new Memory;  // Never destroyed: tensors outlive this library's statics.
REGISTER_ALLOCATOR(kType, &memory)

Tensor laid_out_as(const Tensor& model, c10::Storage storage, c10::DispatchKeySet keys) {
  auto made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  made._set_conj(model.is_conj());
  made._set_neg(model.is_neg());
  return made;
}

// The same memory as a CPU tensor, so that the operator sees the real strides.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_privateuseone()) return tensor;
  c10::DataPtr data(tensor.storage().mutable_data(), c10::Device(c10::kCPU));
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(data), c10::GetCPUAllocator(), true);
  return laid_out_as(tensor, storage, kOnHost);
}

Tensor on_device(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  size_t size = tensor.storage().nbytes();
  c10::Storage storage({}, size, &memory, true);
  if (size) std::memcpy(storage.mutable_data(), tensor.storage().data(), size);
  return laid_out_as(tensor, storage, kOnDevice);
}

// Random numbers, streams and the other things that torch asks of an accelerator

struct Generator final : c10::GeneratorImpl {
  at::Generator host = at::detail::createCPUGenerator();

  Generator() : GeneratorImpl(kDevice, kOnDevice) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.get_state().getIntrusivePtr(); }
  Generator* clone_impl() const override {
    auto* copy = new Generator;
    copy->host = host.clone();
    return copy;
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  at::Generator generator = at::make_generator<Generator>();

  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return generator; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    auto data = memory.allocate(size);
    if (size_t kept = std::min(size, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};
Hooks* const hooks = new Hooks;
const bool registered = (at::RegisterPrivateUse1HooksInterface(hooks), true);

// Work is finished when its call returns, so streams and events have nothing to do.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Stream getStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeEvent(void*) const override { check_not_broken(); }
  void synchronizeStream(const c10::Stream&) const override { check_not_broken(); }
  void synchronizeDevice(c10::DeviceIndex) const override { check_not_broken(); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// Operators

// Starts each sum at another term. `operands` are the operator's arguments, on the host.
void shuffle(const std::string& name, IValue* operands) {
  static std::mt19937 source;
  static std::mutex lock;
  auto shift = [](int64_t length) { std::lock_guard guard(lock); return int64_t(source() % std::max<int64_t>(length, 1)); };
  int first = name == "aten::mm" || name == "aten::bmm" ? 0 : name == "aten::addmm" || name == "aten::baddbmm" ? 1 : -1;
  if (first >= 0) {
    Tensor left = operands[first].toTensor(), right = operands[first + 1].toTensor();
    int64_t by = shift(left.size(-1));
    operands[first] = left.roll({by}, {-1});
    operands[first + 1] = right.roll({by}, {-2});
  } else if (name == "aten::sum" && operands[0].toTensor().dim()) {
    Tensor terms = operands[0].toTensor();
    auto axes = operands[1].isIntList() ? operands[1].toIntVector() : std::vector<int64_t>{};
    int64_t axis = axes.empty() ? 0 : axes[0];
    operands[0] = terms.roll({shift(terms.size(axis))}, {axis});
  }
}

bool is_bad_index(const std::string& message) {
  auto has = [&](const char* words) { return message.find(words) != std::string::npos; };
  return has("out of bounds") || has("index out of range") || has("out of DATA bounds");
}

// For operators that only describe memory, or are made of other operators.
void run_as_it_is(const c10::OperatorHandle& op, Stack* stack) { op.redispatchBoxed(kOnHost, stack); }

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const auto& returns = schema.returns();
  if (!returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite()) return run_as_it_is(op, stack);
  check_not_broken();

  struct Operand { Tensor given, host; bool written; };
  std::vector<Operand> seen;
  size_t count = schema.arguments().size();
  IValue* operands = stack->data() + stack->size() - count;
  for (size_t i = 0; i < count; ++i) {
    const auto& argument = schema.arguments()[i];
    bool written = argument.alias_info() && argument.alias_info()->isWrite();
    auto moved = [&](const Tensor& tensor) {
      // As on CUDA, a CPU scalar is taken as a number.
      TORCH_CHECK(!tensor.defined() || tensor.is_privateuseone() || (tensor.dim() == 0 && !written),
                  "Expected all tensors to be on the same device, but ", argument.name(), " of ",
                  schema.name(), " is on ", tensor.device());
      seen.push_back({tensor, on_host(tensor), written});
      return seen.back().host;
    };
    IValue& value = operands[i];
    if (value.isTensor()) {
      value = moved(value.toTensor());
    } else if (value.isTensorList()) {
      auto tensors = value.toTensorVector();
      for (auto& tensor : tensors) tensor = moved(tensor);
      value = tensors;
    } else if (value.isOptionalTensorList()) {  // Indices, which CUDA also takes from the CPU.
      c10::List<std::optional<Tensor>> indices;
      for (const auto& index : value.toListRef())
        indices.push_back(index.isNone() ? std::nullopt : std::optional(on_host(index.toTensor())));
      value = indices;
    } else if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    } else if (argument.name() == "generator") {
      auto generator = value.isNone() ? hooks->generator : value.toGenerator();
      TORCH_CHECK(generator.device().type() == kType, "Expected a 'simulated' device type for generator but found 'cpu'");
      value = generator.get<Generator>()->host;
    }
  }

  if (shuffles) shuffle(schema.name(), operands);
  try {
    op.redispatchBoxed(kOnHost, stack);
  } catch (const std::exception& error) {
    if (is_bad_index(error.what())) broken = true;
    check_not_broken();
    throw;
  }

  for (auto& [given, host, written] : seen) {
    if (!written || !given.defined()) continue;
    auto* target = given.unsafeGetTensorImpl();
    if (host.storage().data() != given.storage().data()) target->set_storage_keep_dtype(on_device(host).storage());
    if (host.sizes() != given.sizes() || host.strides() != given.strides())
      target->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }
  auto brought_back = [&](const Tensor& result) {
    for (auto& each : seen)
      if (each.written && each.host.is_same(result)) return each.given;
    return on_device(result);
  };
  for (auto value = stack->end() - returns.size(); value != stack->end(); ++value) {
    if (value->isTensor()) {
      *value = brought_back(value->toTensor());
    } else if (value->isTensorList()) {
      auto tensors = value->toTensorVector();
      for (auto& tensor : tensors) tensor = brought_back(tensor);
      *value = tensors;
    }
  }
}

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &memory, kOnDevice, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &memory, kOnDevice, c10::dtype_or_default(dtype));
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool) {
  check_not_broken();
  on_host(target).copy_(on_host(source));
  return target;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  for (auto name : {"resize_", "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor",
                    "is_set_to", "native_dropout"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_as_it_is>());
  // For a device that it does not know, torch would refuse these or take them apart.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

// The CPU's copy resolves a lazy conjugate or negation. torch would do so by copying, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY(simulated, m) { m.def("default_generator", [] { return hooks->generator; }); }
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

}  // namespace

extern "C" void shuffle_sums(bool on) { shuffles = on; }
extern "C" bool is_broken() { return broken; }
