#include "host/members.h"

#include <algorithm>
#include <unordered_map>

namespace rankwise {

Peers::Peers(std::vector<int> given, int own_rank) : ranks(std::move(given)) {
  const auto found = std::find(ranks.begin(), ranks.end(), own_rank);
  place = found == ranks.end() ? -1 : found - ranks.begin();
}

Members::Members(const Membership& membership)
    : rank(membership.rank),
      size(membership.size),
      global_ranks(membership.global_ranks, membership.global_ranks + size),
      is_oversubscribed(membership.is_oversubscribed),
      places(size),
      nodes(size) {
  std::unordered_map<int32_t, int> numbers;
  std::vector<std::vector<int>> by_node;
  for (int peer = 0; peer < size; ++peer) {
    const auto [number, is_new] = numbers.try_emplace(membership.nodes[peer], by_node.size());
    if (is_new) by_node.emplace_back();
    by_node[nodes[peer] = number->second].push_back(peer);
  }

  std::vector<int> in_order, firsts;
  for (const std::vector<int>& neighbours : by_node) {
    firsts.push_back(neighbours.front());
    largest_node = std::max<int>(largest_node, neighbours.size());
    for (const int peer : neighbours) {
      places[peer] = in_order.size();
      in_order.push_back(peer);
    }
  }
  all = {std::move(in_order), rank};
  node = {by_node[nodes[rank]], rank};
  leaders = {std::move(firsts), rank};
}

}  // namespace rankwise
