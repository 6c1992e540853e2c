#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "core/arithmetic.hpp"

namespace tp_plan {

/// A map whose keys are the indices below a known count. It allocates only when it is made, and
/// its values stay in place.
template <class Value>
class IndexMap {
 public:
  explicit IndexMap(std::size_t keys) : places_(keys, -1) { values_.reserve(keys); }

  [[nodiscard]] bool contains(int key) const {
    return places_[key] >= 0 && values_[places_[key]].has_value();
  }

  Value& operator[](int key) {
    if (places_[key] < 0) {
      places_[key] = length(values_);
      values_.emplace_back();
    }
    std::optional<Value>& value = values_[places_[key]];
    return value ? *value : value.emplace();
  }

  /// The key must be there.
  Value& at(int key) { return values_.at(places_[key]).value(); }
  [[nodiscard]] const Value& at(int key) const { return values_.at(places_[key]).value(); }

  void erase(int key) {
    if (places_[key] >= 0) values_[places_[key]].reset();
  }

 private:
  std::vector<int> places_;
  std::vector<std::optional<Value>> values_;
};

}  // namespace tp_plan
