// treadle._plan. It takes and gives plain mappings, which _plan.pyi describes, and loads no torch.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "base/error.h"
#include "models/heads.h"
#include "models/lora.h"
#include "models/quantize.h"
#include "plan/search.h"

namespace treadle::bindings {
namespace {

namespace py = pybind11;
using namespace py::literals;

template <typename T>
void read(const py::dict& from, const char* key, T& value) {
  if (from.contains(key) && !from[key].is_none()) value = from[key].cast<T>();
}

template <typename T>
T get(const py::dict& from, const char* key) {
  return from[key].cast<T>();
}

ModelDefinition read_model(const py::dict& model, bool with_adapters, bool with_losses = true) {
  ModelOptions options;
  const auto dtype = [&](const char* key) {
    return get<std::string>(model, key) == "bfloat16" ? DType::bf16 : DType::f32;
  };
  options.matrix_dtype = dtype("dtype");
  options.activation_dtype = dtype("activation_dtype");
  options.products_read_packed = get<bool>(model, "products_read_packed");
  if (!model["quantize"].is_none())
    options.quantize =
        get<std::string>(model, "quantize") == "nf4" ? Quantize::nf4 : Quantize::as_stored;
  if (with_losses) {
    options.auxiliary = {
        get<double>(model, "mtp_loss_weight"), get<double>(model, "indexer_loss_weight"),
        get<std::string>(model, "indexer_loss") == "dense",
        get<double>(model, "balance_loss_weight"), get<double>(model, "router_bias_rate")};
    options.train_per_layer_embeddings = get<bool>(model, "train_per_layer_embeddings");
  }
  ModelDefinition definition =
      define_model(Config::parse(get<std::string>(model, "config")), options);
  if (with_adapters && !model["lora"].is_none()) {
    LoraOptions lora;
    read(model["lora"], "rank", lora.rank);
    read(model["lora"], "targets", lora.targets);
    read(model["lora"], "modules_to_save", lora.modules_to_save);
    add_adapters(definition, choose_adapters(definition, lora),
                 choose_saved(definition, lora.modules_to_save,
                              get<std::vector<int32_t>>(model, "trained_tokens")));
  }
  // The model's FLOPs are counted without adapters, and as if every weight trained.
  if (with_adapters) pack_weights(definition, options, stated_formats(definition));
  return definition;
}

Parallel read_parallel(const py::dict& from) {
  Parallel parallel{{get<int>(from, "dp"), get<int>(from, "tp"), get<int>(from, "pp"),
                     get<int>(from, "cp"), get<int>(from, "ep")},
                    get<int>(from, "vpp"),
                    parse_schedule(get<std::string>(from, "schedule"))};
  read(from, "layout", parallel.layout);
  read(from, "simplify", parallel.simplify);
  read(from, "fsdp", parallel.fsdp);
  return parallel;
}

Workload read_workload(const py::dict& from) {
  return {get<int64_t>(from, "trees"),
          get<double>(from, "mean_length"),
          get<double>(from, "weighted_length"),
          get<int64_t>(from, "longest"),
          get<double>(from, "target_share"),
          get<int64_t>(from, "completions"),
          get<int64_t>(from, "completion_length"),
          get<int64_t>(from, "micro_batch_tokens"),
          get<bool>(from, "stays_together")};
}

Hardware read_hardware(const py::dict& from) {
  const auto number = [&](const char* key) { return get<double>(from, key); };
  return {number("matrix_rate"),
          number("attention_rate"),
          number("sparse_rate"),
          number("memory_rate"),
          number("op_seconds"),
          number("memory_bytes"),
          number("reserved_bytes"),
          number("fragmentation"),
          get<int>(from, "domain"),
          {number("near_rate"), number("near_latency")},
          {number("far_rate"), number("far_latency")},
          get<bool>(from, "stages_messages"),
          get<int>(from, "concurrent_ranks")};
}

SamplingJob read_sampling(const py::dict& from) {
  SamplingJob sampling{get<bool>(from, "has_reference")};
  if (!from["teacher"].is_none()) sampling.teacher = read_model(from["teacher"], true, false);
  read(from, "mini_batches", sampling.mini_batches);
  read(from, "iterations", sampling.iterations);
  read(from, "cache_bytes", sampling.waves.cache_bytes);
  read(from, "max_sequences", sampling.waves.max_sequences);
  read(from, "least_waves", sampling.waves.at_least);
  read(from, "streamed_parts", sampling.streamed_parts);
  read(from, "samples_ahead", sampling.samples_ahead);
  if (!from["rollout"].is_none()) sampling.rollout = read_parallel(from["rollout"]);
  if (!from["reference"].is_none()) sampling.reference = read_parallel(from["reference"]);
  return sampling;
}

// As far as its settings change the price of a step.
Loss read_loss(const py::dict& from, const std::optional<SamplingJob>& sampling) {
  const auto kind = get<std::string>(from, "kind");
  if (kind == "dpo") return DpoLoss{.loss_type = get<std::vector<std::string>>(from, "loss_type")};
  if (kind == "grpo") {
    return GrpoLoss{.beta = get<double>(from, "beta"),
                    .sequence_ratios = get<bool>(from, "sequence_ratios")};
  }
  if (sampling && sampling->teacher)
    return DistillLoss{.teacher_width = head_parameter(*sampling->teacher).shape[1]};
  return SftLoss();
}

Job read_job(const py::dict& from) {
  Job job{read_model(from["model"], true), read_workload(from["workload"]),
          get<std::string>(from, "recompute") == "full" ? Recompute::full : Recompute::none,
          read_parallel(from["parallel"])};
  if (!from["sampling"].is_none()) job.sampling = read_sampling(from["sampling"]);
  job.loss = read_loss(from["loss"], job.sampling);
  job.hardware = read_hardware(from["hardware"]);
  return job;
}

py::int_ whole(double bytes) { return py::float_(std::ceil(bytes)); }

py::dict write_rank(const RankPlan& rank, const Hardware& hardware) {
  const Memory& m = rank.memory;
  const py::dict traffic;
  for (const auto& [axis, own] : rank.cost.traffic) {
    traffic[axis.c_str()] = py::dict("bytes"_a = whole(own.bytes), "time"_a = own.seconds);
  }
  const py::dict memory("weights"_a = whole(m.weights), "gradients"_a = whole(m.gradients),
                        "optimizer"_a = whole(m.optimizer), "activations"_a = whole(m.activations),
                        "buffers"_a = whole(m.buffers), "kv_cache"_a = whole(m.kv_cache),
                        "overhead"_a = whole(m.total(hardware) - m.tensors()));
  return py::dict("chunks"_a = rank.stages, "layers"_a = rank.layers,
                  "parameters"_a = rank.parameters, "memory"_a = memory,
                  "peak_memory_bytes"_a = whole(m.total(hardware)), "flops"_a = rank.cost.flops,
                  "compute_time"_a = rank.cost.compute_seconds, "traffic"_a = traffic,
                  "idle_time"_a = rank.idle_seconds);
}

py::dict write_role(const RolePlan& role, const Hardware& hardware) {
  py::list stages;
  for (const RankPlan& rank : role.ranks) stages.append(write_rank(rank, hardware));
  const Mesh& mesh = role.mesh;
  const py::dict parallel("dp"_a = mesh.dp, "tp"_a = mesh.tp, "pp"_a = mesh.pp,
                          "vpp"_a = role.pipeline.chunks(), "cp"_a = mesh.cp, "ep"_a = mesh.ep,
                          "schedule"_a = schedule_name(role.pipeline.schedule()),
                          "layout"_a = role.layout);
  return py::dict("parallel"_a = parallel, "ranks"_a = mesh.size(),
                  "micro_batches"_a = role.micro_batches, "time"_a = role.seconds,
                  "stages"_a = stages);
}

py::dict write_plan(const Plan& plan, const Hardware& hardware) {
  const py::dict roles("actor"_a = write_role(plan.actor, hardware));
  if (plan.rollout) roles["rollout"] = write_role(*plan.rollout, hardware);
  if (plan.reference) roles["reference"] = write_role(*plan.reference, hardware);
  return py::dict("step_time"_a = plan.step_seconds, "sync_time"_a = plan.sync_seconds,
                  "peak_memory_bytes"_a = whole(plan.peak_bytes), "fits"_a = plan.fits,
                  "roles"_a = roles);
}

py::dict describe(const py::dict& model) {
  const ModelDefinition bare = read_model(model, false, false);
  return py::dict("model_type"_a = bare.model_type, "vocab_size"_a = bare.vocab_size,
                  "parameters"_a = bare.num_parameters(), "position_limit"_a = bare.position_limit,
                  "config_keys"_a = bare.config.consulted());
}

py::dict plan(const py::dict& request) {
  const Job job = read_job(request);
  const py::dict result = write_plan(make_plan(job), job.hardware);
  result["world_size"] = job.world_size();
  result["trainable_parameters"] = job.model.num_trainable();
  result["tokens"] = job.workload.tokens();
  result["model_flops"] = model_flops(
      job.model.adapters.empty() ? job.model : read_model(request["model"], false), job.workload);
  return result;
}

py::list search(const py::dict& request, int ranks, int count) {
  const Job job = read_job(request);
  py::list found;
  for (const Candidate& candidate : search_layouts(job, ranks, count)) {
    const py::dict result = write_plan(candidate.plan, job.hardware);
    result["recompute"] = candidate.recompute == Recompute::full ? "full" : "none";
    result["fsdp"] = candidate.parallel.fsdp;
    found.append(result);
  }
  return found;
}

py::tuple rank_graph(const py::dict& request, int rank) {
  const Job job = read_job(request);
  const auto compile = [&](bool simplify) {
    Parallel parallel = job.parallel;
    parallel.simplify = simplify;
    const Partition partition = job.partition(parallel);
    if (rank < 0 || rank >= partition.mesh().size()) {
      throw InputError("--rank={} must be from 0 to {}", rank, partition.mesh().size() - 1);
    }
    return compile_training(job.objective(), job.model, partition, rank, job.recompute);
  };
  const Program program = compile(job.parallel.simplify);
  return py::make_tuple(program.str(), compile(false).collectives(), program.collectives());
}

}  // namespace

PYBIND11_MODULE(_plan, m) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {  // NOLINT: its signature
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const InputError& error) {
      py::set_error(py::module_::import("treadle.base.errors").attr("InputError"),
                    py::bytes(error.what()).attr("decode")("utf-8", "replace"));
    }
  });
  m.def("describe", &describe);
  m.def("plan", &plan);
  m.def("search", &search);
  m.def("rank_graph", &rank_graph);
}

}  // namespace treadle::bindings
