// The elements of whole parameters that one rank keeps.
#pragma once

#include <functional>

#include "distributed/rank_placement.h"

namespace treadle {

// Gives a piece's elements, in one dimension and on the host.
using PieceReader = std::function<Tensor(const Piece&)>;

// What a rank holds of a parameter, or its replica's share of that.
enum class Extent { held, share };

// Tensors by parameter, addressed by pieces of the whole.
class Slices {
 public:
  Slices(const ModelDefinition& model, const RankPlacement& placement, Extent extent,
         const TensorMap& tensors);

  bool touches(const Piece& piece) const;
  // Each takes the whole piece's elements, and uses those that it keeps. For a packed parameter
  // they are its blocks, or values to be quantised.
  void write(const Piece& piece, const Tensor& data) const;
  bool equals(const Piece& piece, const Tensor& data) const;
  // Fills in those that it keeps. `data` has their dtype and their device.
  void read(const Piece& piece, const Tensor& data) const;

 private:
  struct Slice {
    Shard part;
    Interval kept;  // Of the part.
    Tensor flat;
    DType dtype;  // The parameter's.

    Interval locate(const Piece& piece) const {
      return part.locate({piece.offset, piece.offset + piece.count}) & kept;
    }
    Tensor at(const Interval& own) const;
    Tensor pick(const Piece& piece, Tensor data) const;
  };

  std::map<std::string, Slice> slices_;
};

// Flat views of the shares within what a rank holds.
TensorMap shares_of(const ModelDefinition& model, const RankPlacement& placement,
                    const TensorMap& parts);

// Every rank calls this with its shares of some sets of tensors. Rank 0 runs `work` with a reader
// for each set, and the others serve it until it ends. Only the piece being read is ever whole.
// Tensors travel as fp32 if it `widens`, and otherwise in their parameters' dtypes.
void collect(const ModelDefinition& model, const RankPlacement& placement,
             const std::vector<const TensorMap*>& sets,
             const std::function<void(const std::vector<PieceReader>&)>& work, bool widens = true);

}  // namespace treadle
