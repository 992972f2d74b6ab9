// The names by which a graph refers to a batch: the symbols in its dimensions, and its inputs.
#pragma once

#include <cstdint>
#include <string>

namespace treadle {

// Comes before the symbols and inputs of the targets for the token after next.
inline constexpr const char* kSecond = "second_";
// Before a symbol, these give its size over a whole cp group, and the input that says where this
// rank's rows lie among those.
inline constexpr const char* kAll = "all_";
inline constexpr const char* kPlacesOf = "places_of_";

// The name of a symbol or input of the KV cache, for the cache of the layers with this window.
inline std::string for_window(const std::string& name, int64_t window) {
  return window == 0 ? name : name + "." + std::to_string(window);
}

}  // namespace treadle

namespace treadle::symbols {

inline constexpr const char* kTokens = "tokens";    // In the forest.
inline constexpr const char* kKeys = "keys";        // Rows that attention can address.
inline constexpr const char* kStates = "states";    // Slots for recurrent states.
inline constexpr const char* kRows = "rows";        // Tokens that go through the head.
inline constexpr const char* kTargets = "targets";  // Tokens that are scored or drawn.
inline constexpr const char* kMembers = "members";  // Pairs of a sequence and one of its rows.
inline constexpr const char* kShare = "share";      // The most tokens on any rank of a cp group.
inline constexpr const char* kPairs = "pairs";      // Of a query and a key that it sees; for costs.

}  // namespace treadle::symbols

namespace treadle::inputs {

inline constexpr const char* kTokens = "tokens";
inline constexpr const char* kPositions = "positions";
inline constexpr const char* kRows = "rows";
inline constexpr const char* kTargetRows = "target_rows";
inline constexpr const char* kTargetIds = "target_ids";
inline constexpr const char* kCacheSlots = "cache_slots";
inline constexpr const char* kStatesFrom = "states_from";
inline constexpr const char* kStatesTo = "states_to";
inline constexpr const char* kNextTokens = "next_tokens";
inline constexpr const char* kMultiplicity = "multiplicity";
inline constexpr const char* kMemberRows = "member_rows";
inline constexpr const char* kMemberSequences = "member_sequences";

}  // namespace treadle::inputs
