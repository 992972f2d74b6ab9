#include "plan/search.h"

#include <numeric>
#include <set>
#include <tuple>

#include "base/settings.h"
#include "plan/layer_prices.h"

namespace treadle {
namespace {

// How many estimates may turn out not to fit, for each candidate that is wanted.
constexpr int kTriesEach = 2;
constexpr int kShares = 8;

std::vector<int> divisors(int number) {
  std::vector<int> found;
  for (int divisor = 1; divisor <= number; ++divisor) {
    if (number % divisor == 0) found.push_back(divisor);
  }
  return found;
}

std::vector<Pipeline> pipelines_of(int ranks, int layers) {
  if (ranks == 1) return {Pipeline()};
  std::vector<Pipeline> all = {Pipeline(Schedule::one_f_one_b, ranks),
                               Pipeline(Schedule::zb_h1, ranks)};
  for (int chunks = 2; chunks <= 3 && chunks * ranks <= layers; ++chunks) {
    all.emplace_back(Schedule::interleaved, ranks, chunks);
  }
  if (2 * ranks <= layers) all.emplace_back(Schedule::zbv, ranks);
  return all;
}

class Searcher {
 public:
  explicit Searcher(const Job& job) : job_(job) {
    for (const ParameterSpec& p : job.model.parameters) {
      if (p.shard_spec.by_expert) experts_ = std::gcd(experts_, p.shape[0]);
    }
  }

  // With the roles in `apart` on ranks of their own, and the others on the actor's.
  std::vector<Candidate> actors(int ranks, int count, const Candidate& apart) {
    for (bool fsdp : std::set{job_.parallel.fsdp, true}) {
      fsdp_ = fsdp;
      for (Recompute mode : std::set{job_.recompute, Recompute::full}) {
        std::vector<Candidate> found = actors(ranks, count, apart, mode);
        if (!found.empty()) return found;
      }
    }
    return {};
  }

  // Stages do not speed up one pass, so it takes as few as fit.
  std::optional<std::pair<Parallel, RolePlan>> forward_role(int ranks, bool samples) const {
    std::optional<std::pair<Parallel, RolePlan>> best;
    for (const Mesh& mesh : meshes(ranks, false)) {
      if (best && mesh.pp > best->first.mesh.pp) break;
      if (mesh.cp > 1 || (mesh.ep > 1 && mesh.ep != std::gcd<int64_t>(experts_, mesh.dp))) continue;
      const Parallel parallel{mesh};
      std::optional<RolePlan> plan = forward_plan(parallel, samples);
      if (!plan || plan->peak_bytes(job_.hardware) > job_.hardware.memory_bytes) continue;
      if (!best || plan->seconds < best->second.seconds) best = {parallel, std::move(*plan)};
    }
    return best;
  }

 private:
  struct Estimate {
    double seconds = 0;
    Parallel parallel;
  };
  struct PricedMesh {
    double least_seconds;
    Mesh mesh;
    LayerPrices prices;
  };

  // Nothing if a teacher does not fit a mesh that the student does.
  std::optional<RolePlan> forward_plan(const Parallel& parallel, bool samples) const {
    if (samples) {
      return plan_sampling(job_.model, job_.partition(parallel), job_.workload,
                           job_.sampling ? job_.sampling->waves : Waves(), job_.hardware);
    }
    try {
      return job_.plan_reference(parallel);
    } catch (const InputError&) {
      return std::nullopt;
    }
  }

  // The mesh's partition with a single stage, if the model allows it.
  std::optional<Partition> flat(Mesh mesh, bool fsdp = false) const {
    mesh.pp = 1;
    try {
      return job_.partition({.mesh = mesh, .fsdp = fsdp});
    } catch (const InputError&) {
      return std::nullopt;
    }
  }

  // Those that the model allows and whose parameters could fit, by rising pp. tp stays within a
  // domain, and no replica is left without data.
  std::vector<Mesh> meshes(int ranks, bool trains) const {
    const Workload work = job_.update_workload();
    const bool divides_sequences = flat({.cp = 2}).has_value();
    std::vector<Mesh> found;
    for (int pp : divisors(ranks)) {
      if (pp > job_.model.num_layers) break;
      for (int tp : divisors(ranks / pp)) {
        const int replicas = ranks / pp / tp;
        for (int ep : divisors(experts_ ? std::gcd<int64_t>(experts_, replicas) : 1)) {
          const Mesh mesh{.dp = replicas, .tp = tp, .pp = pp, .ep = ep};
          if (tp > job_.hardware.domain || !could_fit(mesh, trains)) continue;
          for (int cp : divisors(replicas)) {
            if (cp > 1 && !divides_sequences) break;
            if (replicas / cp <= work.units()) found.push_back({replicas / cp, tp, pp, cp, ep});
          }
        }
      }
    }
    return found;
  }

  bool could_fit(const Mesh& mesh, bool trains) const {
    const std::optional<Partition> partition = flat(mesh, trains && fsdp_);
    if (!partition) return false;
    Memory mean;
    for (const ParameterSpec& parameter : job_.model.parameters) {
      mean.weights += parameter_memory(parameter, *partition, 0, trains).tensors() / mesh.pp;
    }
    return mean.total(job_.hardware) <= job_.hardware.memory_bytes;
  }

  // dp changes only the sums that wait for the update, so meshes share what they can.
  const Graph& graph_of(const Partition& partition, Recompute mode) {
    const Mesh& mesh = partition.mesh();
    const auto [entry, is_new] = graphs_.try_emplace({mesh.tp, mesh.cp, mesh.ep, mode});
    if (is_new) entry->second = derive_training(job_.objective(), partition, 0, mode).graph;
    return entry->second;
  }

  // By the least time that their layers allow.
  std::vector<PricedMesh> price_meshes(const std::vector<Mesh>& all, int tp, Recompute mode) {
    std::vector<PricedMesh> priced;
    for (const Mesh& mesh : all) {
      if (mesh.tp != tp) continue;
      const Partition partition =
          job_.partition({.mesh = {mesh.dp, mesh.tp, 1, mesh.cp, mesh.ep}, .fsdp = fsdp_});
      LayerPrices prices(job_.model, partition, graph_of(partition, mode),
                         micro_batches_of(job_.update_workload(), mesh), job_.hardware);
      priced.push_back({prices.least_seconds(mesh.pp), mesh, std::move(prices)});
    }
    std::ranges::stable_sort(priced, {}, &PricedMesh::least_seconds);
    return priced;
  }

  // The pipelines that seem to fit, the fastest first. tp rises for as long as it can bring a mesh
  // among the `wanted` best.
  std::vector<Estimate> estimates(int ranks, size_t wanted, Recompute mode) {
    const std::vector<Mesh> all = meshes(ranks, true);
    std::vector<Estimate> found;
    std::vector<double> bests;  // Of the meshes so far, ascending.
    const auto is_beaten = [&](double seconds) {
      return bests.size() >= wanted && seconds >= bests[wanted - 1];
    };
    for (int tp : divisors(ranks)) {
      const std::vector<PricedMesh> priced = price_meshes(all, tp, mode);
      if (!priced.empty() && is_beaten(priced[0].least_seconds)) break;
      for (const auto& [least_seconds, mesh, prices] : priced) {
        if (is_beaten(least_seconds)) break;
        std::optional<double> best;
        for (const Pipeline& pipeline : pipelines_of(mesh.pp, job_.model.num_layers)) {
          const std::optional<PipelineEstimate> estimate = prices.estimate(pipeline);
          if (!estimate) continue;
          found.push_back({estimate->seconds,
                           {.mesh = mesh,
                            .vpp = pipeline.chunks(),
                            .schedule = pipeline.schedule(),
                            .layout = mesh.pp > 1 ? estimate->layout.str() : "",
                            .fsdp = fsdp_}});
          best = std::min(best.value_or(estimate->seconds), estimate->seconds);
        }
        if (best) bests.insert(std::ranges::upper_bound(bests, *best), *best);
      }
    }
    std::ranges::stable_sort(found, {}, &Estimate::seconds);
    return found;
  }

  std::vector<Candidate> actors(int ranks, int count, const Candidate& apart, Recompute mode) {
    // An estimate leaves out the update and the other roles, so more are planned than are wanted.
    const size_t wanted = static_cast<size_t>(count) + 2;
    std::vector<Candidate> found;
    size_t tries = kTriesEach * wanted;
    for (const auto& [seconds, parallel] : estimates(ranks, wanted, mode)) {
      const auto same_mesh = [&mesh = parallel.mesh](const Candidate& other) {
        const Mesh& m = other.parallel.mesh;
        return std::tie(m.tp, m.pp, m.cp, m.ep) == std::tie(mesh.tp, mesh.pp, mesh.cp, mesh.ep);
      };
      if (std::ranges::any_of(found, same_mesh)) continue;
      if (found.size() == wanted || tries-- == 0) break;
      Candidate candidate = plan_in_full(parallel, mode, apart);
      if (candidate.plan.fits) found.push_back(std::move(candidate));
    }
    return found;
  }

  Candidate plan_in_full(const Parallel& parallel, Recompute mode, Candidate candidate) {
    candidate.parallel = trial_.parallel = parallel;
    candidate.recompute = mode;
    const Partition partition = job_.partition(parallel);
    std::optional<RolePlan> rollout = candidate.plan.rollout, reference = candidate.plan.reference;
    if (std::optional<SamplingJob>& sampling = trial_.sampling) {
      sampling->rollout = candidate.rollout;
      sampling->reference = candidate.reference;
      if (!rollout) rollout = forward_plan(parallel, true);
      if (!reference && sampling->has_reference) {
        reference = forward_plan(parallel, false);
        if (!reference) return {};  // Which does not fit.
      }
    }
    RolePlan update =
        plan_training(job_.model, partition, derive_training(job_.objective(), partition, 0, mode),
                      job_.update_workload(), job_.hardware);
    candidate.plan = join_roles(trial_, std::move(update), rollout, reference);
    return candidate;
  }

  const Job& job_;
  Job trial_ = job_;
  int64_t experts_ = 0;
  bool fsdp_ = false;  // Of the actors that are being tried.
  std::map<std::tuple<int, int, int, Recompute>, Graph> graphs_;
};

// The sizes of a role that leave a rank for the others.
std::vector<int> shares_of(int ranks) {
  std::vector<int> sizes;
  for (int share = 1; share < kShares; ++share) {
    const int size = static_cast<int>(int64_t{ranks} * share / kShares);
    if (size > 0 && (sizes.empty() || size > sizes.back())) sizes.push_back(size);
  }
  return sizes;
}

// The best for each way to divide the ranks among the roles.
std::vector<Candidate> divide_ranks(Searcher& searcher, int ranks, bool reference_is_apart) {
  const std::vector<int> sizes = shares_of(ranks);
  std::map<int, std::optional<std::pair<Parallel, RolePlan>>> references = {{0, std::nullopt}};
  if (reference_is_apart) {
    references.clear();
    for (int size : sizes) {
      // It runs one pass to the actor's three, so it never gains from the larger share.
      if (2 * size >= ranks) break;
      if (auto role = searcher.forward_role(size, false)) references[size] = std::move(role);
    }
  }
  std::vector<Candidate> found;
  for (int size : sizes) {
    const auto rollout = searcher.forward_role(size, true);
    if (!rollout) continue;
    for (const auto& [more, reference] : references) {
      if (size + more >= ranks) break;
      Candidate apart{.rollout = rollout->first, .plan = {.rollout = rollout->second}};
      if (reference) {
        apart.reference = reference->first;
        apart.plan.reference = reference->second;
      }
      const std::vector<Candidate> best = searcher.actors(ranks - size - more, 1, apart);
      if (best.empty()) continue;
      found.push_back(std::ranges::min(best, {}, [](auto& c) { return c.plan.step_seconds; }));
    }
  }
  return found;
}

}  // namespace

std::vector<Candidate> search_layouts(const Job& job, int ranks, int count) {
  require_setting(ranks >= 1 && ranks <= Partition::kMaxRanks, "--gpus", ranks,
                  fmt::format("from 1 to {}", Partition::kMaxRanks));
  Searcher searcher(job);
  std::vector<Candidate> found =
      job.sampling && job.sampling->rollout
          ? divide_ranks(searcher, ranks, job.sampling->reference.has_value())
          : searcher.actors(ranks, count, {});
  std::ranges::stable_sort(found, {}, [](const Candidate& c) { return c.plan.step_seconds; });
  if (std::ssize(found) > count) found.resize(count);
  return found;
}

}  // namespace treadle
