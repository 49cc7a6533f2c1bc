// Sends and receives that progress together.
//
// Each row of blocks serves one connection, and its blocks share out the connection's channels. A
// channel is a FIFO in the receiver's arena that carries one span of every message. A header gives
// the message's length and type, and may instead offer the sender's own buffer, which the receiver
// then copies in one go. A connection through the proxy has slots of pinned memory instead.
#pragma once
#include "handoff.cuh"
#include "wait.cuh"

__shared__ Exchange batch;

struct Channel {
  u32 peer, number;
  u64 cursor;

  Link *link(u32 owner, u32 other) const {
    return (Link *)(batch.group.arenas[owner] + batch.links) + other * batch.channels + number;
  }

  u64 slot(u32 receiver, u32 sender) const {
    u64 index = (sender * batch.channels + number) * FIFO_SLOTS + cursor % FIFO_SLOTS;
    return batch.group.arenas[receiver] + batch.fifos + index * batch.slot_bytes;
  }

  bool await(const u64 *counter, u64 value, const Message &message) const {
    auto during = [&] { return Activity{0, {u32(message.kind) | u64(peer) << 32, message.bytes, 0}}; };
    return __syncthreads_and(threadIdx.x > 0 || wait_for(batch.group, counter, value, peer, during, false));
  }

  // `copy` counts in 32 bits.
  static void copy_span(u64 from, u64 to, u64 bytes) {
    constexpr u32 MOST = 1 << 30;
#pragma unroll 1
    for (u64 at = 0; at < bytes; at += MOST)
      copy(from + at, to + at, left_of(bytes, at, MOST), threadIdx.x * sizeof(Vector), EXCHANGE_THREADS * sizeof(Vector));
    __syncthreads();
  }

  bool send(const Message &message, u64 at, u64 end) {
    const Ranks &group = batch.group;
    const u64 *tail = &link(group.rank, peer)->tail;
    Link *theirs = link(peer, group.rank);
    if (batch.send_part == END) return await(tail, cursor, message);
    do {
      if (cursor >= FIFO_SLOTS && !await(tail, cursor + 1 - FIFO_SLOTS, message)) return false;
      u32 bytes = message.offer ? 0 : left_of(end, at, batch.slot_bytes);
      copy_span(message.address + at, slot(peer, group.rank), bytes);
      if (threadIdx.x == 0) {
        theirs->headers[cursor % FIFO_SLOTS] = {length_and_type(message.bytes, message.kind), message.offer};
        store_release(&theirs->head, cursor + 1, group.system);
      }
      cursor++, at += bytes;
    } while (at < end && !message.offer);
    return !message.offer || batch.send_part == START || await(tail, cursor, message);
  }

  bool receive(const Message &message, u64 at, u64 end) {
    __shared__ u64 lengths[3];
    const Ranks &group = batch.group;
    Link *own = link(group.rank, peer);
    do {
      if (!await(&own->head, cursor + 1, message)) return false;
      auto header = own->headers[cursor % FIFO_SLOTS];
      u64 sent = header.length_and_type;
      if (sent >> 8 != message.bytes || !(message.accepted_types >> u8(sent) & 1)) {
        if (threadIdx.x > 0) return false;
        describe_lengths(lengths, message.kind, peer, sent, message.bytes);
        report_mismatch(group.host, LENGTHS, 0, lengths, 1, 3);
        return give_up(group, false), false;
      }
      u64 bytes = header.offer ? end - at : left_of(end, at, batch.slot_bytes);
      copy_span(header.offer ? header.offer + at : slot(group.rank, peer), message.address + at, bytes);
      cursor++, at += bytes;
      if (threadIdx.x == 0) store_release(&link(peer, group.rank)->tail, cursor, group.system);
    } while (at < end);
    return true;
  }
};

// Ends that differ in their number of blocks cannot block each other: both take channels in order.
inline bool run_through_fifos(const Connection &connection, const Message &message) {
  u32 channels = least<u64>(greatest<u64>(divide_up(message.bytes, CHANNEL_BYTES), 1), batch.channels);
  u64 span = round_to_vector(divide_up(message.bytes, channels));
#pragma unroll 1
  for (u32 number = blockIdx.x; number < channels; number += gridDim.x) {
    u64 *saved = &batch.group.host.local->cursors[2 * connection.peer + connection.sends][number];
    Channel channel = {connection.peer, number, *saved};
    u64 at = least(number * span, message.bytes), end = least(at + span, message.bytes);
    if (!(connection.sends ? channel.send(message, at, end) : channel.receive(message, at, end))) return false;
    if (threadIdx.x == 0) *saved = channel.cursor;
    __syncthreads();
  }
  return true;
}

// A message's pieces take the slots in turn, from the first. Each slot belongs to one block.
inline bool run_through_proxy(const Connection &connection, const Message &message) {
  u64 room = batch.proxy_slot_bytes;
#pragma unroll 1
  for (u64 piece = 0; piece == 0 || piece * room < message.bytes; piece++) {
    u32 slot = piece % FIFO_SLOTS, bytes = left_of(message.bytes, piece * room, room);
    if (slot % gridDim.x != blockIdx.x) continue;
    u64 callers = message.address + piece * room, pinned = connection.proxy_slots + slot * room;
    ProxyFlags *flags = batch.proxy_flags + connection.queue * FIFO_SLOTS + slot;
    if (connection.sends) Channel::copy_span(callers, pinned, bytes);
    post(flags, message.offer);
    if (!await_proxy(flags)) return false;
    if (!connection.sends) Channel::copy_span(pinned, callers, bytes);
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(EXCHANGE_THREADS, 5) exchange(const __grid_constant__ Exchange argument) {
  copy_argument(batch, argument, EXCHANGE_THREADS);
  __syncthreads();
  const Ranks &group = batch.group;
  const Connection &connection = batch.connections[blockIdx.y];
  bool healthy = __syncthreads_and(threadIdx.x > 0 || !load_relaxed(poison(group, group.rank)));
#pragma unroll 1
  for (u32 i = 0; i < connection.messages && healthy; i++) {
    const Message &message = batch.messages[connection.first + i];
    healthy = connection.proxy_slots ? run_through_proxy(connection, message) : run_through_fifos(connection, message);
  }
  finish(group, connection.queue);
}
