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
  // What a prompt or a completion needs at most: its tokens, and those in one pass.
  struct Need {
    int64_t tokens = 0;
    int64_t at_once = 0;  // 0 once it is only read.
  };
  // What it holds.
  struct Holding {
    std::vector<PageList> pages;
    int32_t state = -1;
    int64_t length = 0;  // The tokens that have been computed.
  };
  // A prompt, and each of its `count` completions.
  struct GroupNeed {
    Need prompt, completion;
    int64_t count = 0;
  };

  // Makes room for all the groups if `bytes` allow it, and always for one completion of any.
  CacheSlots(const SlotBytes& slot_bytes, double bytes, std::span<const GroupNeed> groups);

  // The rows that each pool's tensors must have, by symbol.
  Sizes sizes() const;

  // Returns false, promising nothing, if there is too little room.
  bool promise(std::initializer_list<Need> needs);
  void withdraw(Need need);

  // Gives a pass its pools, which it names even if it has no token.
  void begin(PassSlots& pass) const;
  // Adds a segment: the next tokens of `own`, which goes on from `prompt` if it is a completion.
  // It may be called again for the same tokens, until `advance`.
  void add_segment(RowRange queries, const Holding* prompt, Holding& own, PassSlots& pass);
  // They have been computed. Pages that no later token sees go back.
  void advance(Holding& own, int64_t tokens);
  void release(Holding& own);

 private:
  static constexpr int64_t kStatePool = -1;
  int64_t pages_for(size_t pool, Need need) const;

  std::vector<int64_t>
      windows_;  // By pool. Any kStatePool is last, and its pages are single slots.
  std::vector<PagePool> pools_;
};

}  // namespace treadle
