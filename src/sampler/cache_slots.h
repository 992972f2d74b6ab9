// Where the sampler keeps what layers carry from token to token. There is a pool of pages for all
// keys, one for each size of window, and a pool of slots for recurrent states.
#pragma once

#include <map>
#include <optional>
#include <span>

#include "graph/graph.h"
#include "sampler/pages.h"

namespace treadle {

// The bytes of a slot in each pool, over all layers.
struct SlotBytes {
  std::map<int64_t, double> keys = {{0, 0}};  // By window, where 0 is none.
  std::optional<double> state;

  // The pools that a model's graph needs, with no bytes yet.
  static SlotBytes of(const Graph& model);
  // Each pool's symbol, with its entry here.
  std::map<std::string, double*> by_symbol();
};

// Where one pass writes and reads.
struct PassSlots {
  struct Keys {
    std::vector<int32_t> slots;  // By token.
    AttentionLayout layout;
  };

  std::map<int64_t, Keys> keys;                 // By window.
  std::vector<int32_t> states_from, states_to;  // By token; empty without recurrent layers.
};

class CacheSlots {
 public:
  using Pages = std::vector<int64_t>;  // By pool.
  // What a run of tokens holds.
  struct Holding {
    std::vector<PageList> pages;
    int32_t state = -1;
    int64_t length = 0;  // The tokens that have been computed.
  };
  // The first `length` tokens of a holding.
  struct Part {
    const Holding* holding;
    int64_t length;
  };

  // The pools start empty, and grow until they take `bytes`.
  CacheSlots(const SlotBytes& slot_bytes, double bytes);

  bool has_states() const { return windows_.back() == kStatePool; }
  // Whether a run can be continued from any of its tokens, and not only from its last.
  bool keeps_every_token() const { return windows_.size() == 1; }
  // The rows that each pool's tensors must have, by symbol.
  Sizes sizes() const;

  // The most that a run of `tokens` holds, if `at_once` of them are computed in a pass.
  Pages pages_for(int64_t tokens, int64_t at_once) const;
  // Grows the pools towards `wanted` as far as the bytes allow, and to `least` in any case.
  void reserve(const Pages& wanted, const Pages& least);

  // Takes the room for a run's tokens before `end`. Returns false, taking none, if a pool lacks it.
  bool cover(Holding& own, int64_t end);
  // Gives a pass its pools, which it names even if it has no token.
  void begin(PassSlots& pass) const;
  // Adds a segment: the tokens of `own` from `first` on, which `cover` has made room for. `path`
  // has all that comes before `own`.
  void add_segment(RowRange queries, std::span<const Part> path, const Holding& own, int64_t first,
                   PassSlots& pass) const;
  // So many more have been computed. Pages that no later token sees go back.
  void advance(Holding& own, int64_t tokens);
  void release(Holding& own);

 private:
  static constexpr int64_t kStatePool = -1;

  std::vector<int64_t>
      windows_;  // By pool. Any kStatePool is last, and has single slots for pages.
  std::vector<double> page_bytes_;
  std::vector<PagePool> pools_;
  double bytes_;
};

}  // namespace treadle
