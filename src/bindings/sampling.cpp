// The sampler, and rollouts.

#include "bindings/bindings.h"
#include "sampler/rollout.h"

namespace treadle::bindings {
namespace {

using ModelPtr = std::shared_ptr<SharedModel>;

struct SharedRollout {
  ModelPtr model;
  Rollout rollout;
};

struct SharedSampler {
  ModelPtr model;
  std::shared_ptr<Sampler> sampler;
};

SharedRollout sample(const ModelPtr& self, std::vector<Tokens> prompts, int64_t n,
                     int64_t max_tokens, double temperature, int64_t top_k, double top_p,
                     double min_p, Tokens stop_tokens, uint64_t seed, uint64_t step,
                     int64_t first_index, int64_t micro_batch_tokens, int64_t max_sequences,
                     std::optional<int64_t> cache_bytes, bool record_routing) {
  const SamplingSettings settings{
      n, max_tokens, temperature, top_k, top_p, min_p, std::move(stop_tokens), seed, step};
  const SamplerOptions options{micro_batch_tokens, max_sequences, cache_bytes, record_routing};
  return {self, self->run([&] {
            return Rollout(self->model, std::move(prompts), settings, options, first_index);
          })};
}

SharedSampler open_sampler(const ModelPtr& self, int64_t micro_batch_tokens, int64_t max_sequences,
                           std::optional<int64_t> cache_bytes, bool record_routing,
                           int64_t top_tokens, const std::optional<std::array<int64_t, 3>>& keep) {
  const SamplerOptions options{micro_batch_tokens, max_sequences, cache_bytes, record_routing,
                               top_tokens};
  return {self, self->run([&] {
            std::shared_ptr<Sampler> sampler = Sampler::of(*self->model, options);
            if (keep)
              sampler->keep_activations({(*keep)[0], (*keep)[1], static_cast<double>((*keep)[2])});
            return sampler;
          })};
}

Request read_request(const py::dict& from) {
  const auto read = [&]<typename T>(const char* key, T& value) { value = from[key].cast<T>(); };
  Request request;
  SamplingSettings& s = request.settings;
  read("prompt", request.prompt);
  read("max_tokens", s.max_tokens);
  read("temperature", s.temperature);
  read("top_k", s.top_k);
  read("top_p", s.top_p);
  read("min_p", s.min_p);
  read("stop_tokens", s.stop_tokens);
  read("seed", s.seed);
  read("step", s.step);
  read("index", request.index);
  read("member", request.first_member);
  read("first_token", request.first_token);
  read("affinity", request.affinity);
  return request;
}

py::list advance(SharedSampler& self, const std::vector<std::pair<int64_t, py::dict>>& submitted,
                 const std::vector<int64_t>& aborted) {
  std::vector<std::pair<int64_t, Request>> requests;
  requests.reserve(submitted.size());
  for (const auto& [id, request] : submitted) requests.emplace_back(id, read_request(request));
  py::list draws;
  for (const Draw& draw : self.model->run([&] {
         for (auto& [id, request] : requests) self.sampler->submit(id, std::move(request));
         for (int64_t id : aborted) self.sampler->abort(id);
         return self.sampler->step();
       })) {
    const char* finish = !draw.finish ? "" : draw.finish == FinishReason::stop ? "stop" : "length";
    draws.append(py::make_tuple(draw.request, draw.token, draw.logprob, draw.entropy, finish,
                                draw.top, draw.routing));
  }
  return draws;
}

}  // namespace

void bind_sampling(py::module_& m, py::class_<SharedModel, ModelPtr>& model) {
  py::class_<SharedRollout>(m, "Rollout")
      .def_property_readonly(
          "_decode_seconds",
          [](const SharedRollout& self) { return self.rollout.decode_seconds(); })
      .def_property_readonly(
          "_replayed_steps",
          [](const SharedRollout& self) { return self.rollout.replayed_steps(); })
      .def("__iter__", [](const py::object& self) { return self; })
      .def("__next__", [](SharedRollout& self) {
        std::optional<Group> group = self.model->run([&] { return self.rollout.next(); });
        if (!group) throw py::stop_iteration();
        return std::move(*group);
      });
  py::class_<SharedSampler>(m, "Sampler").def("advance", &advance, "submitted"_a, "aborted"_a);

  const SamplingSettings s;
  const SamplerOptions options;
  const auto budget = "micro_batch_tokens"_a = options.micro_batch_tokens;
  const auto most = "max_sequences"_a = options.max_sequences;
  model
      .def("sample", &sample, "prompts"_a, py::kw_only(), "n"_a = s.n,
           "max_tokens"_a = s.max_tokens, "temperature"_a = s.temperature, "top_k"_a = s.top_k,
           "top_p"_a = s.top_p, "min_p"_a = s.min_p, "stop_tokens"_a = py::tuple(), "seed"_a = 0,
           "step"_a = 0, "first_index"_a = 0, budget, most, "cache_bytes"_a = py::none(),
           "record_routing"_a = false)
      .def("sampler", &open_sampler, py::kw_only(), budget, most, "cache_bytes"_a = py::none(),
           "record_routing"_a = false, "top_tokens"_a = 0, "keep"_a = py::none());
}

}  // namespace treadle::bindings
