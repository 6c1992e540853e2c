#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <cstddef>
#include <initializer_list>

#include "core/error.hpp"

namespace tp_plan {

/// A short list that is trivially copyable and never allocates, because the search copies millions
/// of shapes and shardings.
template <class T, std::size_t Capacity>
class InlineVector {
 public:
  using value_type = T;

  InlineVector() = default;
  InlineVector(std::initializer_list<T> items) {
    for (const T& item : items) push_back(item);
  }

  static InlineVector filled(int count, const T& item) {
    InlineVector list;
    for (int i = 0; i < count; ++i) list.push_back(item);
    return list;
  }

  void push_back(const T& item) {
    ensure(size_ < static_cast<int>(Capacity), "an inline list is full");
    items_[size_++] = item;
  }

  /// The items from `first` up to `last`, excluding `last`.
  [[nodiscard]] InlineVector slice(int first, int last) const {
    InlineVector list;
    for (int i = first; i < last; ++i) list.push_back(items_[i]);
    return list;
  }

  /// The position of the first `item`, or -1.
  [[nodiscard]] int index_of(const T& item) const {
    // std::find is unrolled for long lists, and much slower on these.
    for (int index = 0; index < size_; ++index) {
      if (items_[index] == item) return index;
    }
    return -1;
  }

  [[nodiscard]] bool contains(const T& item) const { return index_of(item) >= 0; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] const T& back() const { return items_[size_ - 1]; }
  [[nodiscard]] const T* begin() const { return items_.data(); }
  [[nodiscard]] const T* end() const { return items_.data() + size_; }
  T* begin() { return items_.data(); }
  T* end() { return items_.data() + size_; }
  const T& operator[](int index) const { return items_[index]; }
  T& operator[](int index) { return items_[index]; }

  friend InlineVector operator+(InlineVector left, const InlineVector& right) {
    for (const T& item : right) left.push_back(item);
    return left;
  }

  friend bool operator==(const InlineVector& left, const InlineVector& right) {
    if (left.size_ != right.size_) return false;
    for (int index = 0; index < left.size_; ++index) {
      if (left.items_[index] != right.items_[index]) return false;
    }
    return true;
  }
  /// A shorter list counts as padded with value-initialised items, which its unused places are.
  friend auto operator<=>(const InlineVector& left, const InlineVector& right) {
    using Order = std::compare_three_way_result_t<T>;
    for (int index = 0; index < std::max(left.size_, right.size_); ++index) {
      if (left.items_[index] != right.items_[index])
        return left.items_[index] <=> right.items_[index];
    }
    return Order(left.size_ <=> right.size_);
  }

 private:
  std::array<T, Capacity> items_{};
  int size_ = 0;
};

}  // namespace tp_plan
