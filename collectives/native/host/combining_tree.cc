#include "host/combining_tree.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "host/network/butterfly.h"

namespace rankwise {
namespace {

// On one node every rank reads all messages, so they share this budget.
constexpr size_t kNodeBudget = 8 << 10;
// Between nodes, a message has up to this many bytes of runs, and as many of numbers. Up to that
// size, doubling the whole is faster than halving it, which takes twice the rounds.
constexpr size_t kSectionBytes = 16 << 10;
constexpr size_t kLargestRecordBetweenNodes = 4 << 10;

// A message is this head, the runs, and then the numbers. Either part is empty if it was lost: the
// runs because they did not fit, and the numbers because the ranks make different calls.
struct MessageHead {
  uint32_t runs_bytes, numbers_bytes;
};

// A record follows this head.
struct RunHead {
  uint32_t ranks, bytes;
  size_t stride() const { return sizeof(RunHead) + divide_up(bytes, 8) * 8; }
};

constexpr size_t kHeadsBytes = sizeof(MessageHead) + sizeof(RunHead);

template <class Head>
Head read_head(const std::byte* at) {
  Head head;
  std::memcpy(&head, at, sizeof head);
  return head;
}

template <class Head>
void write_head(std::byte* at, const Head& head) {
  std::memcpy(at, &head, sizeof head);
}

size_t numbers_offset(MessageHead head) { return Packing::aligned(sizeof head + head.runs_bytes); }

const std::byte* numbers_of(const std::byte* message) {
  return message + numbers_offset(read_head<MessageHead>(message));
}

size_t message_bytes(const std::byte* message) {
  const auto head = read_head<MessageHead>(message);
  return numbers_offset(head) + head.numbers_bytes;
}

template <class Visit>
void for_each_run(const std::byte* message, Visit visit) {
  const std::byte* at = message + sizeof(MessageHead);
  for (const std::byte* end = at + read_head<MessageHead>(message).runs_bytes; at < end;) {
    const auto run = read_head<RunHead>(at);
    visit(run, at + sizeof run);
    at += run.stride();
  }
}

// Joins the messages' runs at `out`. Returns their size, or 0 if they are lost.
size_t merge_runs(const Sources& messages, std::byte* out, size_t capacity) {
  size_t last = 0, end = 0;
  bool is_lost = false;
  for (const std::byte* message : messages) {
    is_lost |= read_head<MessageHead>(message).runs_bytes == 0;
    for_each_run(message, [&](RunHead run, const std::byte* record) {
      const auto before = end ? read_head<RunHead>(out + last) : RunHead{};
      if (end && before.bytes == run.bytes &&
          std::memcmp(out + last + sizeof run, record, run.bytes) == 0) {
        write_head(out + last, RunHead{before.ranks + run.ranks, run.bytes});
      } else if (end + run.stride() <= capacity) {
        write_head(out + end, run);
        std::memcpy(out + end + sizeof run, record, run.bytes);
        last = std::exchange(end, end + run.stride());
      } else {
        is_lost = true;
      }
    });
  }
  return is_lost ? 0 : end;
}

}  // namespace

CombiningTree::CombiningTree(HostCollectives& host)
    : host_(host), members_(host.members), window_(host.window()) {
  if (host_.network()) {
    // Every node's areas must hold a whole message. Those of the largest need not be the smallest.
    size_t room = SIZE_MAX;
    for (int ranks = 1; ranks <= members_.largest_node; ++ranks)
      room = std::min(room, Window::area_bytes_for(ranks));
    runs_capacity_ = numbers_capacity_ = std::min(kSectionBytes, (room / 2 - kHeadsBytes) & ~15);
    record_capacity_ = std::min(kLargestRecordBetweenNodes, runs_capacity_ / 2);
  } else {
    runs_capacity_ = 0;
    record_capacity_ = numbers_capacity_ = kLine + kNodeBudget / members_.size;
  }
}

bool CombiningTree::takes(const Packing& packing) const {
  return (host_.network() ? packing.partial_bytes(packing.all()) : packing.all().size()) <=
         numbers_capacity_;
}

std::byte* CombiningTree::own_record() { return window_.own_area() + kHeadsBytes; }

void CombiningTree::run(size_t record_bytes, const Packing* allreduce) {
  std::byte* const own = window_.own_area();
  const RunHead run{1, uint32_t(record_bytes)};
  const MessageHead head{uint32_t(run.stride()), uint32_t(allreduce ? allreduce->all().size() : 0)};
  write_head(own, head);
  write_head(own + sizeof head, run);
  if (allreduce) allreduce->pack(allreduce->all(), own + numbers_offset(head));
  window_.share();

  level_ = {};
  runs_.clear();
  run_ends_.clear();
  gathered_.clear();
  if (!host_.network()) {
    for (int peer = 0; peer < window_.size; ++peer) add_runs(window_.shared_by(peer));
    return;
  }
  const Butterfly tree(members_.leaders.size(), 0);
  if (members_.is_leader()) combine_between_nodes(allreduce, window_.own_area());
  window_.share();
  level_ = Level().above(members_.largest_node).above(tree.largest_cell()).above(1 << tree.levels);
  add_runs(window_.shared_by(0));
  if (runs_.empty()) gather_records({reinterpret_cast<char*>(own + kHeadsBytes), record_bytes});
}

// Both partners of a round combine the same two messages in the same order, so all get the same.
void CombiningTree::combine_between_nodes(const Packing* allreduce, std::byte* outcome) {
  const std::vector<int>& leaders = members_.leaders.ranks;
  const Butterfly tree(leaders.size(), members_.leaders.place);
  const int first = tree.first_of(tree.cell), neighbours = tree.size_of(tree.cell);
  const size_t capacity = kHeadsBytes + runs_capacity_ + numbers_capacity_;
  std::byte *own, *spare;

  host_.network()->meet(1 + tree.levels, [&](Lane& lane) {
    std::byte* const mailbox = lane.mailbox((neighbours + 1) * capacity);
    const auto box = [=](int seat) { return mailbox + seat * capacity; };
    own = box(tree.seat), spare = box(neighbours);
    const auto combine_into_own = [&](const Sources& messages, int most_terms) {
      combine(messages, allreduce, most_terms, spare);
      std::swap(own, spare);
    };

    combine(nodes_messages(), allreduce, members_.largest_node, own);
    Sources cell;
    for (int seat = 0; seat < neighbours; ++seat) {
      cell.push_back(box(seat));
      if (seat == tree.seat) continue;
      lane.receive(leaders[first + seat], box(seat), capacity);
      lane.send(leaders[first + seat], own, message_bytes(own));
    }
    lane.then([&, cell, combine_into_own] { combine_into_own(cell, tree.largest_cell()); });

    std::byte* const theirs = box(tree.seat ? 0 : 1);
    for (int level = 0; level < tree.levels; ++level) {
      lane.then([&, level, theirs] {
        lane.receive(leaders[tree.partner(level)], theirs, capacity);
        if (tree.is_guest()) return;
        const bool is_host = tree.seat == tree.width - 1;
        const int guests = is_host ? tree.size_of(tree.other_cell(level)) - tree.width : 0;
        for (int place = tree.partner(level); place <= tree.partner(level) + guests; ++place)
          lane.send(leaders[place], own, message_bytes(own));
      });
      lane.then([&, level, theirs, combine_into_own] {
        combine_into_own(tree.is_lower(level) ? Sources{own, theirs} : Sources{theirs, own}, 2);
      });
    }
  });
  std::memcpy(outcome, own, message_bytes(own));
}

// Ranks that make different calls may still bring equally many bytes. Adding those does no harm,
// since the records show the difference, and no result is written before `finish_allreduce`.
void CombiningTree::combine(const Sources& messages, const Packing* allreduce, int most_terms,
                            std::byte* out) {
  MessageHead head{uint32_t(merge_runs(messages, out + sizeof head, runs_capacity_)), 0};
  const Level next = level_.above(most_terms);
  if (allreduce) {
    Sources terms;
    for (const std::byte* message : messages)
      if (read_head<MessageHead>(message).numbers_bytes == allreduce->bytes_at(level_))
        terms.push_back(numbers_of(message));
    if (terms.size() == messages.size()) {
      allreduce->combine(allreduce->all(), terms, level_, next, out + numbers_offset(head));
      head.numbers_bytes = allreduce->bytes_at(next);
    }
  }
  write_head(out, head);
  level_ = next;
}

Sources CombiningTree::nodes_messages() const {
  Sources messages;
  for (int peer = 0; peer < window_.size; ++peer) messages.push_back(window_.shared_by(peer));
  return messages;
}

void CombiningTree::add_runs(const std::byte* message) {
  for_each_run(message, [&](RunHead run, const std::byte* record) {
    runs_.push_back({int(run.ranks), record});
    run_ends_.push_back((run_ends_.empty() ? 0 : run_ends_.back()) + run.ranks);
  });
}

// This goes through MPI alone, and so leaves the outcome's numbers in the window.
void CombiningTree::gather_records(std::string_view own) {
  gathered_ = host_.gather_texts(own);
  for (const int rank : members_.all.ranks) {
    runs_.push_back({1, reinterpret_cast<const std::byte*>(gathered_[rank].data())});
    run_ends_.push_back(runs_.size());
  }
}

const std::byte* CombiningTree::record_of(int rank) const {
  const auto end = std::upper_bound(run_ends_.begin(), run_ends_.end(), members_.places[rank]);
  return runs_[end - run_ends_.begin()].record;
}

void CombiningTree::finish_allreduce(const Packing& packing) const {
  Sources terms = host_.network() ? Sources{window_.shared_by(0)} : nodes_messages();
  for (const std::byte*& term : terms) {
    if (read_head<MessageHead>(term).numbers_bytes != packing.bytes_at(level_))
      throw Error(Code::kInternal, "the ranks agreed on the call, but sent different data");
    term = numbers_of(term);
  }
  packing.finish(packing.all(), terms, level_, members_.size);
}

}  // namespace rankwise
