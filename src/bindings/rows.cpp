// Examples, pairs, groups and their advantages.

#include "bindings/bindings.h"
#include "train/advantages.h"

namespace treadle::bindings {
namespace {

FinishReason parse_reason(const std::string& name) {
  return choose<FinishReason>("finish_reason", name, {"stop", "length"});
}

std::vector<int16_t> parse_routing(const py::bytes& given) {
  const std::string_view bytes = given;
  if (bytes.size() % sizeof(int16_t) != 0) throw InputError("a group's routing is cut short");
  std::vector<int16_t> routing(bytes.size() / sizeof(int16_t));
  std::ranges::copy(bytes, reinterpret_cast<char*>(routing.data()));
  return routing;
}

// Python gets a copy, which says so if it is edited.
template <typename Row, typename T>
void bind_list(py::class_<Row>& row, const char* name, std::vector<T> Row::*field) {
  const py::handle copied =
      py::object(py::module_::import("treadle.base.copied").attr("Copied")).release();
  row.def_property(
      name, [=](const Row& self) { return copied(self.*field); },
      [=](Row& self, std::vector<T> values) { self.*field = std::move(values); });
}

void bind_completion(py::module_& m) {
  py::class_<Completion> completion(m, "Completion");
  bind_list(completion, "ids", &Completion::ids);
  bind_list(completion, "logprobs", &Completion::logprobs);
  bind_list(completion, "entropy", &Completion::entropy);
  bind_list(completion, "ref_logprobs", &Completion::ref_logprobs);
  bind_list(completion, "mask", &Completion::mask);
  bind_list(completion, "advantages", &Completion::advantages);
  completion
      .def(py::init([](Tokens ids, std::vector<float> logprobs, double advantage,
                       std::vector<float> ref_logprobs, const std::string& reason,
                       const std::optional<Tokens>& mask,
                       const std::optional<std::vector<float>>& advantages) {
             return Completion{std::move(ids),
                               std::move(logprobs),
                               {},
                               parse_reason(reason),
                               advantage,
                               std::move(ref_logprobs),
                               mask.value_or(Tokens()),
                               advantages.value_or(std::vector<float>())};
           }),
           "ids"_a, py::kw_only(), "logprobs"_a = py::tuple(), "advantage"_a = 0.0,
           "ref_logprobs"_a = py::tuple(), "finish_reason"_a = "stop", "mask"_a = py::none(),
           "advantages"_a = py::none())
      .def_readwrite("advantage", &Completion::advantage)
      .def_readwrite("episode_tokens", &Completion::episode_tokens)
      .def_property(
          "finish_reason",
          [](const Completion& c) {
            return c.finish_reason == FinishReason::stop ? "stop" : "length";
          },
          [](Completion& c, const std::string& name) { c.finish_reason = parse_reason(name); });
}

void bind_group(py::module_& m) {
  py::class_<Group> row(m, "Group");
  bind_list(row, "prompt", &Group::prompt);
  row.def(py::init([](Tokens prompt, std::vector<Completion> completions, int64_t index,
                      std::optional<int64_t> weight_version, const py::bytes& routing) {
            return Group{std::move(prompt), std::move(completions), index, weight_version,
                         parse_routing(routing)};
          }),
          "prompt"_a, "completions"_a, py::kw_only(), "index"_a = 0,
          "weight_version"_a = py::none(), "routing"_a = py::bytes())
      .def_readwrite("index", &Group::index)
      .def_readwrite("weight_version", &Group::weight_version)
      .def_property(
          "routing",
          [](const Group& group) {
            return py::bytes(reinterpret_cast<const char*>(group.routing.data()),
                             group.routing.size() * sizeof(int16_t));
          },
          [](Group& group, const py::bytes& routing) { group.routing = parse_routing(routing); })
      .def_property_readonly("completions", [](const py::object& self) {
        py::list views;
        for (Completion& completion : self.cast<Group&>().completions) {
          views.append(py::cast(&completion, py::return_value_policy::reference_internal, self));
        }
        return py::tuple(views);
      });
}

// Python's groups lie apart, and their completions must stay where they are.
void edit_advantages(const std::vector<Group*>& groups,
                     const std::function<void(std::span<Group>)>& edit) {
  std::vector<Group> copies;
  for (const Group* group : groups) {
    if (!group) throw py::type_error("groups must not hold None");
    copies.push_back(*group);
  }
  edit(copies);
  for (size_t g = 0; g < groups.size(); ++g) {
    for (size_t c = 0; c < copies[g].completions.size(); ++c) {
      groups[g]->completions[c].advantage = copies[g].completions[c].advantage;
      groups[g]->completions[c].advantages = std::move(copies[g].completions[c].advantages);
    }
  }
}

RewardStats assign(const std::vector<Group*>& groups, const std::vector<Scores>& scores,
                   const std::optional<std::vector<double>>& weights,
                   const std::string& scale_rewards, const std::string& aggregation) {
  auto scale = choose<RewardScale>("scale_rewards", scale_rewards, {"group", "batch", "none"});
  if (choose<bool>("multi_objective_aggregation", aggregation,
                   {"sum_then_normalize", "normalize_then_sum"})) {
    if (scale != RewardScale::group)
      throw InputError("scale_rewards={} cannot be used with normalize_then_sum", scale_rewards);
    scale = RewardScale::by_function;
  }
  RewardStats stats;
  edit_advantages(groups, [&](std::span<Group> own) {
    stats = assign_advantages(own, scores, weights.value_or(std::vector<double>()), scale);
  });
  return stats;
}

}  // namespace

void bind_rows(py::module_& m) {
  py::class_<Example> example(m, "Example");
  bind_list(example, "ids", &Example::ids);
  bind_list(example, "labels", &Example::labels);
  bind_list(example, "weights", &Example::weights);
  example.def(py::init([](const Tokens& ids, const std::optional<Tokens>& labels,
                          const std::optional<std::vector<float>>& weights) {
                return Example{ids, labels.value_or(ids), weights.value_or(std::vector<float>())};
              }),
              "ids"_a, "labels"_a = py::none(), "weights"_a = py::none());
  py::class_<Pair>(m, "Pair").def(py::init<Example, Example, float, float>(), "chosen"_a,
                                  "rejected"_a, "ref_chosen"_a, "ref_rejected"_a);
  bind_completion(m);
  bind_group(m);

  py::class_<RewardStats>(m, "RewardStats")
      .def_readonly("rewards", &RewardStats::rewards)
      .def_readonly("mean", &RewardStats::mean)
      .def_readonly("std", &RewardStats::std)
      .def_readonly("zero_std_share", &RewardStats::zero_std_share)
      .def_readonly("function_means", &RewardStats::function_means);
  m.def("assign_advantages", &assign, "groups"_a, "scores"_a, py::kw_only(),
        "weights"_a = py::none(), "scale_rewards"_a = "group",
        "multi_objective_aggregation"_a = "sum_then_normalize");
  m.def(
      "keep_top_entropy",
      [](const std::vector<Group*>& groups, double share, bool skips_truncated) {
        edit_advantages(
            groups, [&](std::span<Group> own) { keep_top_entropy(own, share, skips_truncated); });
      },
      "groups"_a, "share"_a, py::kw_only(), "skips_truncated"_a = false);
}

}  // namespace treadle::bindings
