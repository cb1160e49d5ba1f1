// Runs an operator on device tensors with the CPU's kernel, on host aliases of the same memory.
#pragma once
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "hardware.h"

namespace simulated {
using torch::jit::Stack;

template <class Convert>
IValue map_tensors(const IValue& value, const Convert& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(convert(value.toTensor())) : value;
  if (!value.isList() || value.isIntList()) return value;
  impl::GenericList converted(value.toList().elementType());
  for (const auto& item : value.toListRef()) converted.push_back(map_tensors(item, convert));
  return converted;
}

inline void copy_layout(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

inline Tensor view_of(Storage storage, DispatchKey key, const Tensor& like) {
  auto view = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  copy_layout(view, like);
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

inline at::SparseTensorImpl* sparse(const Tensor& tensor) {
  return static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

// The tensors of one call, each with its host alias.
struct Aliases {
  SmallVector<std::pair<Storage, Storage>, 4> storages;
  SmallVector<std::pair<Tensor, Tensor>, 4> tensors;
  std::optional<Device> device;

  Tensor to_host(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    if (!device) device = resolved(tensor.device());
    for (auto& [on_device, on_host] : tensors)
      if (on_device.is_same(tensor)) return on_host;
    if (tensor.is_sparse()) {
      auto alias = empty_sparse(DispatchKey::SparseCPU, tensor);
      copy_sparse(alias, tensor, &Aliases::to_host);
      return tensors.emplace_back(tensor, alias).second;
    }
    Storage host = Memory::host_storage(tensor.storage());
    storages.emplace_back(tensor.storage(), host);
    return tensors.emplace_back(tensor, view_of(std::move(host), DispatchKey::CPU, tensor)).second;
  }

  Tensor to_device(const Tensor& tensor) {
    for (auto& [on_device, on_host] : tensors)
      if (on_host.is_same(tensor)) return on_device;
    if (tensor.is_sparse()) {
      auto result = empty_sparse(DispatchKey::SparseCUDA, tensor);
      copy_sparse(result, tensor, &Aliases::to_device);
      return result;
    }
    for (auto& [on_device, on_host] : storages)
      if (on_host.is_alias_of(tensor.storage())) return view_of(on_device, DispatchKey::CUDA, tensor);
    Storage adopted({}, tensor.storage().nbytes(), Memory::adopt(tensor.storage(), target()), &memory, true);
    storages.emplace_back(adopted, tensor.storage());
    return view_of(std::move(adopted), DispatchKey::CUDA, tensor);
  }

  // The kernel may have resized its outputs.
  void write_back() {
    for (auto& [on_device, on_host] : storages)
      if (host_pointer(on_device.data()) != on_host.data()) {
        on_device.set_data_ptr_noswap(Memory::adopt(on_host, on_device.device()));
        on_device.set_nbytes(on_host.nbytes());
      }
    for (auto& [on_device, on_host] : tensors)
      if (on_device.is_sparse())
        copy_sparse(on_device, on_host, &Aliases::to_device);
      else if (on_device.sizes() != on_host.sizes() || on_device.strides() != on_host.strides())
        copy_layout(on_device, on_host);
  }

  Device target() const { return device ? *device : resolved(kCUDA); }

 private:
  Tensor empty_sparse(DispatchKey key, const Tensor& like) const {
    DeviceGuard guard(target());
    return at::detail::make_tensor<at::SparseTensorImpl>(DispatchKeySet(key), like.dtype());
  }

  void copy_sparse(const Tensor& to, const Tensor& from, Tensor (Aliases::*convert)(const Tensor&)) {
    auto indices = (this->*convert)(sparse(from)->indices()), values = (this->*convert)(sparse(from)->values());
    sparse(to)->raw_resize_(sparse(from)->sparse_dim(), sparse(from)->dense_dim(), from.sizes());
    sparse(to)->set_indices_and_values_unsafe(indices, values);
    sparse(to)->set_coalesced(sparse(from)->coalesced());
  }
};

// A CPU tensor may be an index, or a scalar that is only read.
inline void check_devices(const FunctionSchema& schema, const IValue* arguments) {
  std::optional<Device> common;
  for (const auto& argument : schema.arguments()) {
    const IValue& value = *arguments++;
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    auto check = [&](const IValue& item) {
      if (!item.isTensor() || !item.toTensor().defined()) return;
      const Tensor& tensor = item.toTensor();
      bool is_index = value.isList() && argument.name() == "indices";
      if (tensor.is_cpu() && (is_index || (tensor.dim() == 0 && !is_written))) return;
      TORCH_CHECK(!common || *common == tensor.device(), "Expected all tensors to be on the same device, but found at ",
                  "least two devices, ", *common, " and ", tensor.device(), "! (argument ", argument.name(), " of ",
                  schema.name(), ")");
      common = tensor.device();
    };
    check(value);
    if (value.isList())
      for (const auto& item : value.toListRef()) check(item);
  }
}

inline void draw_from_device(IValue& argument, Device device) {
  auto given = argument.isNone() ? default_generator(device.index()) : argument.toGenerator();
  auto* generator = dynamic_cast<Generator*>(given.unsafeGetGeneratorImpl());
  TORCH_CHECK(generator, "Expected a 'cuda' device type for generator but found '", given.device().type(), "'");
  argument = generator->next();
}

inline void run_on_host(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  const auto& schema = op.schema();
  size_t count = schema.arguments().size(), first = stack->size() - count;
  bool is_copy = schema.name() == "aten::copy_";
  if (!is_copy) check_devices(schema, stack->data() + first);
  Aliases aliases;
  IValue destination = is_copy ? (*stack)[first] : IValue();
  for (size_t i = first; i < stack->size(); i++) {
    IValue& value = (*stack)[i];
    if (value.isDevice() && value.toDevice().is_cuda()) {
      aliases.device = resolved(value.toDevice());
      value = Device(kCPU);
    } else {
      value = map_tensors(value, [&](const Tensor& tensor) { return aliases.to_host(tensor); });
    }
  }
  for (size_t i = 0; i < count; i++)
    if (schema.arguments()[i].name() == "generator") draw_from_device((*stack)[first + i], aliases.target());
  op.redispatchBoxed(DispatchKeySet(keys.has(DispatchKey::Sparse) ? DispatchKey::SparseCPU : DispatchKey::CPU), stack);
  aliases.write_back();
  if (is_copy) {
    stack->back() = std::move(destination);
    return;
  }
  for (size_t i = first; i < stack->size(); i++)
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& tensor) { return aliases.to_device(tensor); });
}

// For a CPU kernel that reads no memory: it makes a view, or calls other operators.
inline void run_as_it_is(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

// The device's storage takes the place of the CPU's, which `run_on_host` would give the alias alone.
inline void set_storage(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
  size_t count = op.schema().arguments().size(), first = stack->size() - count;
  Tensor self = (*stack)[first].toTensor();
  Storage storage({}, 0, Memory::allocate_on(self.device(), 0), &memory, true);
  if (count > 1) {
    IValue& source = (*stack)[first + 1];
    storage = source.isStorage() ? source.toStorage() : source.toTensor().storage();
    TORCH_CHECK(storage.device() == self.device(), "Attempted to set the storage of a tensor on device \"",
                self.device(), "\" to a storage on different device \"", storage.device(), "\"");
  }
  Aliases aliases;
  Tensor alias = aliases.to_host(self);
  Storage host = aliases.storages.emplace_back(storage, Memory::host_storage(storage)).second;
  (*stack)[first] = alias;
  if (count > 1) {
    IValue& source = (*stack)[first + 1];
    source = source.isStorage() ? IValue(host) : IValue(view_of(host, DispatchKey::CPU, source.toTensor()));
  }
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  aliases.write_back();
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  copy_layout(self, alias);
  stack->back() = self;
}

// Flash attention wherever the CPU has a kernel for it, since context parallelism has rules only for fused kernels.
inline int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                const std::optional<Tensor>& mask, double dropout, bool is_causal,
                                std::optional<double>, bool has_groups) {
  auto& context = at::globalContext();
  bool fits = (context.userEnabledFlashSDP() || context.userEnabledMemEfficientSDP() || context.userEnabledCuDNNSDP());
  fits = fits && !mask && dropout == 0;
  for (const Tensor* tensor : {&query, &key, &value})
    fits = fits && !tensor->is_nested() && tensor->dim() == 4 && tensor->sym_stride(3) == 1 &&
           TORCH_GUARD_OR_FALSE(tensor->sym_numel().sym_gt(0)) && tensor->sym_size(0) == query.sym_size(0) &&
           tensor->sym_size(3) == query.sym_size(3);
  fits = fits && key.sym_size(1) == value.sym_size(1) && (has_groups || key.sym_size(1) == query.sym_size(1));
  fits = fits && (!is_causal || key.sym_size(2) == query.sym_size(2));
  return static_cast<int64_t>(fits ? at::SDPBackend::flash_attention : at::SDPBackend::math);
}
}  // namespace simulated
