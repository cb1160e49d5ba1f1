// Collectives on device tensors. gloo moves the bytes, and a group that was made as "nccl" follows NCCL's rules.
#pragma once
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <thread>

#include "operators.h"

namespace simulated {
using c10d::ReduceOp;
using ivalue::Future;
using Tensors = std::vector<Tensor>;

struct Work : c10d::Work {
  intrusive_ptr<Future> future;
  Tensors outputs;
  std::vector<intrusive_ptr<c10d::Work>> parts;

  bool isCompleted() override { return future->completed(); }
  bool isSuccess() const override { return !future->hasError(); }
  int sourceRank() const override { return parts[0]->sourceRank(); }
  Tensors result() override { return outputs; }
  intrusive_ptr<Future> getFuture() override { return future; }
  bool wait(std::chrono::milliseconds timeout) override {
    auto deadline = std::chrono::steady_clock::now() + timeout;
    for (; timeout.count() > 0 && !future->completed(); std::this_thread::sleep_for(std::chrono::milliseconds(1)))
      TORCH_CHECK(std::chrono::steady_clock::now() < deadline, "NCCL operation timed out");
    future->waitAndThrow();
    synchronize();
    return true;
  }
};

// With NCCL a program may drop an operation's handle, and synchronize the device in place of waiting.
inline std::mutex unfinished_lock;
inline auto& unfinished = *new std::vector<intrusive_ptr<Future>>;

inline void wait_for_collectives() {
  std::unique_lock guard(unfinished_lock);
  auto futures = unfinished;
  guard.unlock();
  for (auto& future : futures) future->waitAndThrow();
}

inline Tensors tensors_in(const IValue& value) {
  Tensors found;
  map_tensors(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

// One call of a c10d operator: the gloo operations that it starts, and what is left to do once they end.
struct Call {
  const FunctionSchema& schema;
  IValue* arguments;
  intrusive_ptr<c10d::Backend> gloo;
  std::vector<intrusive_ptr<c10d::Work>> parts;
  std::vector<std::function<void()>> afterwards;

  const IValue* find(const char* name) const {
    auto index = schema.argumentIndexWithName(name);
    return index ? arguments + *index : nullptr;
  }
  template <class Options>
  Options options() const {
    Options made;
    if (auto* timeout = find("timeout")) made.timeout = std::chrono::milliseconds(timeout->toInt());
    return made;
  }
  static Tensor flat(const Tensor& tensor) {
    TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be non-overlapping and dense");
    return tensor.as_strided({tensor.numel()}, {1});
  }
  static Tensor joined(const Tensors& pieces) {
    Tensors rows;
    for (auto& piece : pieces) rows.push_back(piece.reshape({-1}));
    return at::cat(rows);
  }
  static std::vector<int64_t> lengths(const Tensors& pieces) {
    std::vector<int64_t> found;
    for (auto& piece : pieces) found.push_back(piece.numel());
    return found;
  }
  // gloo has no kernels for bool, float8 and complex numbers.
  static Tensor plain(const Tensor& tensor) {
    if (tensor.is_complex()) return at::view_as_real(tensor);
    return tensor.scalar_type() == kBool || isFloat8Type(tensor.scalar_type()) ? tensor.view(kByte) : tensor;
  }
  void split_afterwards(const Tensor& buffer, const Tensors& outputs) {
    afterwards.push_back([=] {
      auto pieces = buffer.split_with_sizes(lengths(outputs));
      for (size_t i = 0; i < outputs.size(); i++) outputs[i].copy_(pieces[i].view(outputs[i].sizes()));
    });
  }

  template <class Options>
  Options prepare_reduction(const Tensor& buffer) {
    auto made = options<Options>();
    auto asked = *find("reduce_op")->toCustomClass<ReduceOp>();
    made.reduceOp = asked.op_ == ReduceOp::AVG || asked.op_ == ReduceOp::PREMUL_SUM ? ReduceOp::SUM : asked.op_;
    if (buffer.scalar_type() == kBool && asked.op_ == ReduceOp::SUM) made.reduceOp = ReduceOp::MAX;
    if (asked.op_ == ReduceOp::PREMUL_SUM) {
      auto* factor = static_cast<c10d::NCCLPreMulSumSupplement*>(asked.supplement_.get());
      buffer.mul_(factor->tensor_factor.defined() ? factor->tensor_factor.item() : Scalar(factor->double_factor));
    }
    if (asked.op_ == ReduceOp::AVG)
      afterwards.push_back([buffer, size = gloo->getSize()] {
        at::isIntegralType(buffer.scalar_type(), true) ? buffer.div_(size, "trunc") : buffer.div_(size);
      });
    return made;
  }
  void all_reduce(const Tensor& tensor) {
    Tensors buffers{tensor.is_sparse() ? tensor : plain(flat(tensor))};
    parts.push_back(gloo->allreduce(buffers, prepare_reduction<c10d::AllreduceOptions>(tensor)));
  }
  void reduce(const Tensor& tensor) {
    auto root = find("root_rank")->toInt();
    auto buffer = root == gloo->getRank() ? flat(tensor) : flat(tensor).clone();  // gloo overwrites every rank's.
    auto made = prepare_reduction<c10d::ReduceOptions>(buffer);
    made.rootRank = root;
    Tensors buffers{plain(buffer)};
    parts.push_back(gloo->reduce(buffers, made));
  }
  void reduce_scatter(const Tensor& output, const Tensors& inputs) {
    auto sizes = lengths(inputs);
    TORCH_CHECK_TYPE(output.dtype() == inputs[0].dtype(), "input tensor must be the same type as the output tensor.");
    TORCH_CHECK_VALUE((int)sizes.size() == gloo->getSize() && sizes[gloo->getRank()] == output.numel(),
                      "input tensor must be the same size as output size times world size");
    auto buffer = joined(inputs);
    all_reduce(buffer);
    split_afterwards(buffer.split_with_sizes(sizes)[gloo->getRank()], {output});
  }
  void all_gather(const Tensors& outputs, const Tensor& input) {
    TORCH_CHECK_TYPE(outputs[0].dtype() == input.dtype(), "output tensor must have the same type as input tensor");
    auto sizes = lengths(outputs);
    TORCH_CHECK_VALUE((int)sizes.size() == gloo->getSize() && sizes[gloo->getRank()] == input.numel(),
                      "output tensor size must be equal to world_size times input tensor size");
    if (sizes != std::vector<int64_t>(sizes.size(), input.numel()))
      return all_to_all(outputs, Tensors(outputs.size(), input));
    auto buffer = input.new_empty({gloo->getSize(), input.numel()});
    std::vector<Tensors> rows{plain(buffer).unbind()};
    Tensors own{plain(input.reshape({-1}))};
    parts.push_back(gloo->allgather(rows, own, options<c10d::AllgatherOptions>()));
    split_afterwards(buffer.view({-1}), outputs);
  }
  void all_to_all(const Tensors& outputs, const Tensors& inputs) {
    auto received = lengths(outputs), sent = lengths(inputs);
    auto from = joined(inputs), into = joined(outputs);
    parts.push_back(gloo->alltoall_base(into, from, received, sent, options<c10d::AllToAllOptions>()));
    split_afterwards(into, outputs);
  }
  void broadcast(const Tensor& tensor) {
    auto made = options<c10d::BroadcastOptions>();
    made.rootRank = find("root_rank")->toInt();
    Tensors buffers{plain(flat(tensor))};
    parts.push_back(gloo->broadcast(buffers, made));
  }
  Tensors shares(const Tensor& whole) const {
    TORCH_CHECK_VALUE(whole.is_contiguous(), "Tensors must be contiguous");
    return flat(whole).tensor_split(gloo->getSize());
  }

  // False where gloo's own rules are NCCL's. The operators are known by their arguments, since torch renames them.
  bool start_as_nccl() {
    auto is = [&](const char* stem) { return schema.name().find(stem) != std::string::npos; };
    auto outputs = tensors_in(arguments[0]), inputs = tensors_in(arguments[1]);
    auto is_nested = [&](int i) { return arguments[i].isList() && !arguments[i].isTensorList(); };
    if (is("send") || is("recv_")) {
      if (!find("dst") && !find("src")) return false;
      Tensors buffers{is("send") ? flat(outputs[0]).clone() : flat(outputs[0])};
      // NCCL ignores tags, and pairs messages by their order.
      parts.push_back(is("send") ? gloo->send(buffers, find("dst")->toInt(), 0) : gloo->recv(buffers, find("src")->toInt(), 0));
    } else if (is("reduce_scatter")) {
      for (size_t i = 0; i < outputs.size(); i++) reduce_scatter(outputs[i], is_nested(1) ? inputs : shares(inputs[i]));
    } else if (is("allreduce") || is("all_reduce")) {
      for (auto& tensor : outputs) all_reduce(tensor);
    } else if (is("reduce")) {
      reduce(outputs[0]);
    } else if ((is("allgather") || is("all_gather")) && !(is_nested(0) && inputs.size() > 1)) {
      for (size_t i = 0; i < inputs.size(); i++) all_gather(is_nested(0) ? outputs : shares(outputs[i]), inputs[i]);
    } else if ((is("alltoall") || is("all_to_all")) && arguments[0].isList()) {
      all_to_all(outputs, inputs);
    } else if (is("broadcast")) {
      broadcast(outputs[0]);
    }
    return !parts.empty();
  }

  intrusive_ptr<Work> finish(Tensors outputs, Device device) {
    auto work = make_intrusive<Work>();
    work->future = make_intrusive<Future>(ListType::create(TensorType::get()));
    work->outputs = outputs;
    work->parts = parts;
    auto remaining = std::make_shared<std::atomic<size_t>>(parts.size());
    auto part_ended = [=, future = work->future, steps = afterwards](std::exception_ptr error) {
      if (error) return future->setErrorIfNeeded(error);
      if (--*remaining) return;
      for (auto& step : steps) step();
      DeviceGuard guard(device);  // NCCL runs the future's callbacks on the operation's device.
      future->markCompleted(List<Tensor>(outputs));
    };
    bool is_message = find("tag");
    for (auto& part : parts) {
      if (!is_message) {
        part->getFuture()->addCallback([=](Future& ended) { part_ended(ended.exception_ptr()); });
        continue;
      }
      // gloo's messages have no future, and only waiting shows that one has arrived.
      std::thread([=] {
        std::exception_ptr error;
        try {
          part->wait();
        } catch (...) {
          error = std::current_exception();
        }
        part_ended(error);
      }).detach();
    }
    std::lock_guard guard(unfinished_lock);
    unfinished.erase(std::remove_if(unfinished.begin(), unfinished.end(), [](auto& one) { return one->completed(); }),
                     unfinished.end());
    unfinished.push_back(work->future);
    return work;
  }
};

// On a GPU these crash the process inside gloo.
inline void refuse_for_gloo(const std::string& name) {
  for (const char* stem : {"send", "recv", "allgather_coalesced", "allgather_into_tensor_coalesced"})
    TORCH_CHECK(name.find(stem) == std::string::npos, "gloo cannot run ", name, " on CUDA tensors; use nccl");
}

inline void run_collective(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  const auto& schema = op.schema();
  size_t first = stack->size() - schema.arguments().size();
  keys = keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  Call call{schema, stack->data() + first};
  auto group = call.find("process_group")->toCustomClass<c10d::ProcessGroup>();
  if (keys.has_backend(BackendComponent::CUDABit)) call.gloo = group->getBackend(kCUDA);
  if (!call.gloo || call.gloo->getBackendName() != "gloo") return op.redispatchBoxed(keys, stack);

  using Type = c10d::ProcessGroup::BackendType;  // torch registers "nccl2" and "nccl-lazy" as custom backends.
  bool is_nccl = group->getBackendType() == Type::NCCL || group->getBackendType() == Type::CUSTOM;
  if (!is_nccl) refuse_for_gloo(schema.name());
  IValue outputs = (*stack)[first];
  Aliases aliases;
  auto to_host = [&](const Tensor& tensor) {
    TORCH_CHECK_VALUE(tensor.is_cuda(), "Tensors must be CUDA and dense");
    TORCH_CHECK_VALUE(!tensor.is_sparse() || !is_nccl, "NCCL does not support all_reduce with sparse tensors");
    TORCH_CHECK_VALUE(tensor.device() == aliases.device.value_or(tensor.device()), "Tensors must be on one GPU");
    return aliases.to_host(tensor);
  };
  for (size_t i = first; i < stack->size(); i++) (*stack)[i] = map_tensors((*stack)[i], to_host);
  bool is_reduce_scatter = schema.name().find("reduce_scatter") != std::string::npos;  // gloo's has no future.
  if (!((is_nccl || is_reduce_scatter) && call.start_as_nccl())) {
    op.redispatchBoxed(keys, stack);
    if (schema.returns().empty()) return;
    call.parts.push_back(stack->back().toCustomClass<c10d::Work>());
    if (keys.has(DispatchKey::Sparse)) call.afterwards.push_back([aliases]() mutable { aliases.write_back(); });
  }
  intrusive_ptr<c10d::Work> work = call.finish(tensors_in(outputs), aliases.target());
  stack->resize(first);
  if (schema.returns().size() == 2) stack->push_back(outputs);
  stack->emplace_back(work);
}
}  // namespace simulated
