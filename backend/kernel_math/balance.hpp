#pragma once

#include <cmath>
#include <cstdint>

#include "backend/kernel_math/router.hpp"
#include "backend/runtime/kernel_call.hpp"

// The arithmetic of the experts' balancing loss, which all devices share.
//
// An expert's load is its share of a sequence's choices, times the number of experts. A token's
// term is the mean load under the router's scores, so it is 1 if the loads are even. The loads
// count as constants.

namespace tp_plan {

/// Tells which of a shard's tokens belong to each of its sequences.
class SequenceTokens {
 public:
  /// `labels` has one element for each token.
  SequenceTokens(const Shard& labels, int batch_dim)
      : sequences_(labels.box.extent[batch_dim]),
        inner_(element_count(labels.box.extent.slice(batch_dim + 1, labels.box.extent.size()))),
        length_(sequences_ > 0 ? labels.box.size() / sequences_ : 0) {}

  [[nodiscard]] constexpr std::int64_t length() const { return length_; }
  [[nodiscard]] constexpr std::int64_t token(std::int64_t sequence, std::int64_t nth) const {
    return (((nth / inner_ * sequences_) + sequence) * inner_) + (nth % inner_);
  }
  [[nodiscard]] constexpr std::int64_t sequence_of(std::int64_t token) const {
    return token / inner_ % sequences_;
  }

 private:
  std::int64_t sequences_;
  std::int64_t inner_;
  std::int64_t length_;
};

/// An expert's score, before it is divided by the sum over all experts.
constexpr float raw_score(Scoring scoring, float logit, float highest_logit) {
  return scoring == Scoring::Softmax ? expf(logit - highest_logit) : own_score(scoring, logit);
}

/// One token's term, from sums over all experts.
class BalanceTerm {
 public:
  /// `counted` is the sum of each raw score times its expert's count.
  constexpr BalanceTerm(std::int64_t experts, float choices, float scores, float counted)
      : load_of_choice_(static_cast<float>(experts) / choices),
        share_(1 / (scores + 1e-20F)),  // All scores may be zero.
        value_(load_of_choice_ * counted * share_) {}

  [[nodiscard]] constexpr float value() const { return value_; }
  /// The derivative by the logit of an expert that the sequence chose `count` times.
  [[nodiscard]] constexpr float slope(Scoring scoring, float logit, float score,
                                      float count) const {
    return score * share_ * ((load_of_choice_ * count) - value_) *
           (scoring == Scoring::Softmax ? 1 : own_score_growth(scoring, logit));
  }

 private:
  float load_of_choice_;
  float share_;
  float value_;
};

}  // namespace tp_plan
