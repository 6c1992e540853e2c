#include "backend/kernel_math/routed_rows.hpp"

namespace tp_plan {
namespace {

void narrow_to(std::vector<Shard>& shards, int expert, std::int64_t first_row, std::int64_t rows) {
  for (Shard& shard : shards) {
    Shape& extent = shard.box.extent;
    const bool of_rows = !shard.layout->is_per_expert();
    const std::int64_t bytes_each = shard.bytes() / extent[0];
    shard.data += bytes_each * (of_rows ? first_row : expert);
    extent = of_rows ? Shape{rows, extent[1]} : extent.slice(1, extent.size());
    shard.box.offset = Shape::filled(extent.size(), 0);
  }
}

}  // namespace

RoutedRows::RoutedRows(const Routing& routing, std::vector<std::int32_t> counts, int rank)
    : routing_(routing), counts_(std::move(counts)), own_(routing.group.position(rank)) {}

int RoutedRows::first_expert(int place) const {
  return routing_.first_expert_of(place * routing_.expert_tp);
}

UnevenExchange RoutedRows::exchange(const Collective& collective) const {
  const std::int64_t row_bytes = collective.chunk_bytes();
  const int members = routing_.group.size();
  const int parts = routing_.expert_tp;
  std::vector<Piece> as_sender;
  std::int64_t row = 0;
  for (int place = 0; place < members / parts; ++place) {
    for (int expert = first_expert(place); expert < first_expert(place + 1); ++expert) {
      const std::int64_t rows = count(own_, expert);
      for (int part = 0; part < parts && rows > 0; ++part) {
        const std::int64_t first = row + (collective.returns ? part * routing_.sent_rows : 0);
        as_sender.push_back({(place * parts) + part, first * row_bytes, rows * row_bytes});
      }
      row += rows;
    }
  }
  std::vector<Piece> as_holder;
  row = 0;
  for (int expert = first_expert(own_ / parts); expert < first_expert((own_ / parts) + 1);
       ++expert) {
    for (int member = 0; member < members; ++member) {
      const std::int64_t rows = count(member, expert);
      if (rows > 0) as_holder.push_back({member, row * row_bytes, rows * row_bytes});
      row += rows;
    }
  }
  ensure(row <= routing_.held_rows, "no rank gets more rows than it has room for");
  if (collective.returns) std::swap(as_sender, as_holder);
  return {routing_.group, std::move(as_sender), std::move(as_holder)};
}

void RoutedRows::launch(const KernelCall& call, Device& device) const {
  const auto run = [&](int expert, std::int64_t first_row, std::int64_t rows) {
    if (rows == 0) return;
    KernelCall part = call;
    narrow_to(part.inputs, expert, first_row, rows);
    narrow_to(part.outputs, expert, first_row, rows);
    device.launch(part);
  };
  const bool by_expert =
      call.kernel->kind == KernelKind::Matmul || call.kernel->kind == KernelKind::Sum;
  const int place = own_ / routing_.expert_tp;
  std::int64_t held = 0;
  for (int expert = first_expert(place); expert < first_expert(place + 1); ++expert) {
    const std::int64_t first_row = held;
    for (int member = 0; member < routing_.group.size(); ++member) held += count(member, expert);
    if (by_expert) run(expert - first_expert(place), first_row, held - first_row);
  }
  if (!by_expert) run(0, 0, held);
}

}  // namespace tp_plan
