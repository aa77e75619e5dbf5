#include "host/network/network_collectives.h"

#include "host/network/chunk.h"

namespace rankwise {
namespace {

// This bounds a chunk's partial results, and so a lane's mailbox, whatever the number of peers.
constexpr size_t kChunkBytes = 1 << 20;
constexpr size_t kSliceAlignment = 64;
constexpr int kMostPeersPerLane = 16;

// One chunk of a reducescatter or an allgather: the same fraction of every rank's block. They are
// packed in the order of the butterfly's slices, so that each message is one run of bytes.
class Blocks {
 public:
  // `place_block` makes the Buffer for a rank's part, from its range in the whole tensor and its
  // offset in that rank's block.
  template <class PlaceBlock>
  Blocks(const Peers& peers, const std::vector<Range>& blocks, const Transfer& transfer,
         size_t chunk, size_t chunks, PlaceBlock place_block)
      : tree(peers.size(), peers.place) {
    const size_t width = size_of(transfer.buffers->dtype);
    for (int slice = 0; slice < tree.slices(); ++slice) {
      first_buffers_.push_back(buffers.size());
      const Range places = tree.places_of(slice);
      for (size_t place = places.begin; place < places.end; ++place) {
        if (int(place) == peers.place) own = buffers.size(), has_guest = place + 1 < places.end;
        const Range block = blocks[peers.ranks[place]];
        const size_t count = block.size() / width;
        const size_t first = count * chunk / chunks, end = count * (chunk + 1) / chunks;
        buffers.push_back(place_block(place, block.begin + first * width, first * width));
        buffers.back().count = end - first;
        buffers.back().dtype = transfer.buffers->dtype;
      }
    }
    first_buffers_.push_back(buffers.size());
    packing.emplace(Transfer{buffers.data(), buffers.size(), nullptr, nullptr, transfer.op, 0, {}});
  }

  Range range_of(size_t buffer) const {
    return {packing->offset_of(buffer), packing->offset_of(buffer + 1)};
  }

  static std::shared_ptr<Chunk> chunk_of(const std::shared_ptr<Blocks>& self, Lane& lane,
                                         const Peers& peers) {
    const auto boundary = [blocks = self.get()](size_t slice) {
      return blocks->packing->offset_of(blocks->first_buffers_[slice]);
    };
    return std::make_shared<Chunk>(lane, peers, *self->packing, boundary, self);
  }

  const Butterfly tree;
  std::vector<Buffer> buffers;
  std::optional<Packing> packing;
  size_t own = 0;  // the index of this rank's buffer, which that of its guest follows
  bool has_guest = false;
  std::vector<std::byte> guests_result;

 private:
  Sizes first_buffers_;  // of each slice
};

}  // namespace

void NetworkCollectives::start_allreduce(const Packing& packing) {
  const size_t slices = Butterfly(peers_.size(), peers_.place).slices();
  const size_t step = kChunkBytes / packing.widening();
  for (size_t offset = 0; offset < packing.all().end; offset += step) {
    const Range range = packing.all().part(offset, step);
    const auto boundary = [range, slices,
                           units = divide_up(range.size(), kSliceAlignment)](size_t slice) {
      return std::min(range.begin + units * slice / slices * kSliceAlignment, range.end);
    };
    network_.start([&](Lane& lane) {
      const auto chunk = std::make_shared<Chunk>(lane, peers_, packing, boundary);
      chunk->reduce();
      chunk->gather();
    });
  }
}

void NetworkCollectives::allreduce(const Packing& packing) {
  start_allreduce(packing);
  network_.drain();
}

void NetworkCollectives::reducescatter(const Transfer& transfer) {
  const Buffer& buffer = *transfer.buffers;
  const auto shares = end_to_end(transfer.send_counts, peers_.size(), buffer.dtype);
  const size_t chunks =
      divide_up(buffer.count * partial_size_of(buffer.dtype, transfer.op), kChunkBytes);
  for (size_t index = 0; index < chunks; ++index) {
    const auto blocks = std::make_shared<Blocks>(
        peers_, shares, transfer, index, chunks, [&](int place, size_t in_whole, size_t in_block) {
          std::byte* const result = place == peers_.place ? buffer.recv + in_block : nullptr;
          return Buffer{buffer.send + in_whole, result, {}, {}};
        });
    if (blocks->has_guest) {
      Buffer& guests = blocks->buffers[blocks->own + 1];
      blocks->guests_result.resize(guests.bytes());
      guests.recv = blocks->guests_result.data();
    }
    network_.start([&](Lane& lane) {
      const auto chunk = Blocks::chunk_of(blocks, lane, peers_);
      chunk->reduce();
      const Range own = blocks->range_of(blocks->own);
      if (blocks->has_guest) {
        const Range guests = blocks->range_of(blocks->own + 1);
        chunk->then([&, guests, at = chunk->packed(guests.begin)] {
          lane.send(peers_.ranks[peers_.place + 1], at, guests.size());
        });
      } else if (blocks->tree.is_guest()) {
        std::byte* const at = chunk->packed(own.begin);
        chunk->then([&, own, at] { lane.receive(peers_.ranks[peers_.place - 1], at, own.size()); });
        chunk->then([own, at, &packing = *blocks->packing] { packing.unpack(own, at); });
      }
    });
  }
  network_.drain();
}

void NetworkCollectives::allgather(const Transfer& transfer) {
  const Buffer& buffer = *transfer.buffers;
  const auto parts = end_to_end(transfer.recv_counts, peers_.size(), buffer.dtype);
  const size_t chunks = divide_up(parts.back().end, kChunkBytes);
  for (size_t index = 0; index < chunks; ++index) {
    const auto blocks = std::make_shared<Blocks>(
        peers_, parts, transfer, index, chunks, [&](int place, size_t in_whole, size_t in_block) {
          const std::byte* input = place == peers_.place ? buffer.send + in_block : nullptr;
          return Buffer{input, buffer.recv + in_whole, {}, {}};
        });
    network_.start([&](Lane& lane) {
      const auto chunk = Blocks::chunk_of(blocks, lane, peers_);
      const Packing& packing = *blocks->packing;
      const Range own = blocks->range_of(blocks->own);
      std::byte* const at = chunk->packed(own.begin);
      packing.pack(own, at);
      const bool is_guest = blocks->tree.is_guest();
      if (is_guest) lane.send(peers_.ranks[peers_.place - 1], at, own.size());
      if (blocks->has_guest)
        lane.receive(peers_.ranks[peers_.place + 1], at + own.size(),
                     blocks->range_of(blocks->own + 1).size());
      if (!is_guest)
        chunk->then([&packing, at, slice = chunk->last_slice()] { packing.unpack(slice, at); });
      chunk->gather();
    });
  }
  network_.drain();
}

// Each rank sends to the peer so many places ahead, and receives from the one so many behind. A
// transfer takes several such distances, and each pair needs only as many steps as its own message.
void NetworkCollectives::alltoall(const Transfer& transfer) {
  const Buffer& buffer = *transfer.buffers;
  const int size = peers_.size(), rank = peers_.ranks[peers_.place];
  const auto outgoing = end_to_end(transfer.send_counts, size, buffer.dtype);
  const auto incoming = end_to_end(transfer.recv_counts, size, buffer.dtype);
  copy(buffer.recv + incoming[rank].begin, buffer.send + outgoing[rank].begin,
       outgoing[rank].size());

  const int batch = std::min<int>(divide_up(size - 1, Network::kLanes), kMostPeersPerLane);
  const size_t slot = kChunkBytes / batch;
  for (int first = 1; first < size; first += batch) {
    std::vector<std::pair<int, int>> pairs;  // whom to send to, and whom to receive from
    size_t longest = 0;
    for (int distance = first; distance < std::min(first + batch, size); ++distance) {
      const int to = peers_.ranks[(peers_.place + distance) % size];
      const int from = peers_.ranks[(peers_.place + size - distance) % size];
      pairs.emplace_back(to, from);
      longest = std::max({longest, outgoing[to].size(), incoming[from].size()});
    }
    network_.start([&](Lane& lane) {
      const size_t room = std::min(slot, longest);
      std::byte* const sent = lane.mailbox(2 * room * pairs.size());
      std::byte* const received = sent + room * pairs.size();
      for (size_t offset = 0; offset < longest; offset += slot) {
        lane.then([&, pairs, offset, room, sent, received] {
          for (size_t index = 0; index < pairs.size(); ++index) {
            const auto [to, from] = pairs[index];
            const Range part = outgoing[to].part(offset, slot);
            lane.receive(from, received + index * room, incoming[from].part(offset, slot).size());
            copy(sent + index * room, buffer.send + part.begin, part.size());
            lane.send(to, sent + index * room, part.size());
          }
        });
        lane.then([&, pairs, offset, room, received] {
          for (size_t index = 0; index < pairs.size(); ++index) {
            const Range part = incoming[pairs[index].second].part(offset, slot);
            rankwise::copy(buffer.recv + part.begin, received + index * room, part.size());
          }
        });
      }
    });
  }
  network_.drain();
}

}  // namespace rankwise
