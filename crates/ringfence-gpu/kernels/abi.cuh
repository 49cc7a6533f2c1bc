// What the host passes to the kernels, and the memory that both read. `src/abi.rs` mirrors and
// documents each of these; a test compares every offset and constant.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 MAX_RANKS = 32, MAX_BLOCKS = 128, MAX_CHANNELS = 64, CONNECTIONS = 2 * MAX_RANKS;
constexpr u32 BATCH_STEPS = 64, BATCH_OPERANDS = 128, FIFO_SLOTS = 4, HANDOFF_STEPS = 16, ONE_SHOT_TURNS = 4;
constexpr u32 PARTIAL_SUMS = 1024, QUANTIZED_GROUP = 64;
constexpr u64 CHANNEL_BYTES = 32 << 10;

enum Family : u32 { INT8, INT16, INT32, INT64, FLOAT8, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };
enum Operator : u32 { SUM, PRODUCT, MIN, MAX, AND, OR, XOR };
enum Extra : u32 { PLAIN, DIVIDE, SCALE };
enum SendPart : u32 { WHOLE, START, END };
enum Space : u32 { INPUT, OUTPUT, WORK };
enum Mismatch : u32 { NO_MISMATCH, CALLS, LENGTHS, REPLAYS, NOT_FINITE };

struct alignas(16) Vector {
  u32 words[4];
};

constexpr u32 WARP = 32, MAX_THREADS = 256;
// What one warp reads or writes in one step.
constexpr u32 ROW = WARP * sizeof(Vector);

struct Arithmetic {
  Family family;
  u16 variant;
  u8 tuned, stepwise;
  Operator op;
  u32 divisor;
  u64 factor, factor_address;
};

struct Activity {
  u64 number, call[3];
};

struct Stall {
  u64 milliseconds;
  Activity during;
};

struct Report {
  Stall stalls[MAX_RANKS];
  u64 mismatch, number, words[3 * MAX_RANKS];
};

struct Progress {
  u64 calls, barriers;
};

struct Local {
  u64 reported;
  u32 arrivals, departures;
  u64 decision;
  Progress blocks[MAX_BLOCKS];
  u64 cursors[CONNECTIONS][MAX_CHANNELS];
  // As many as there are queues.
  u64 finished[1];
};

struct HostLink {
  Local *local;
  Report *report;
  const u64 *abort;
};

struct Ranks {
  HostLink host;
  u32 rank, ranks, system, counted;
  u64 arenas[MAX_RANKS];
};

// Eight bytes of payload, each half beside a flag.
struct alignas(16) Line {
  u64 low, high;
};

struct Header {
  u64 call[3], input, output, bytes, longest_and_offered;
};

struct Inbox {
  u64 barriers, unused[3];
  Line headers[2][sizeof(Header) / sizeof(u64)];
};

struct Side {
  u64 input, input_bytes, output, output_bytes;
};

struct Peer {
  Side side;
  u64 offered_input, offered_output, offered_bytes;
};

struct OperandMask {
  u32 sources, destinations, pulls, shares, share, unused;
};

struct Program {
  const u64 *words;
  u32 waves, widest_tile, chunks_per_block, slice_chunk_bytes;
  u64 slices, chunk_bytes;
};

struct Start {
  const Local *local;
  const u64 *poison;
};

struct Collective {
  Start start;
  u64 call[3];
  u32 one_shot_tile, offered, varied, inboxes;
  u64 lines, work, stripe, fold_bytes;
  Arithmetic arithmetic;
  OperandMask mask;
  Program program, direct_program, fallback;
  Ranks group;
  Peer peers[MAX_RANKS];
};

struct Step {
  u64 bytes;
  u16 first, sources, destinations, extra;
};

struct Solo {
  HostLink host;
  const u64 *ready;
  u32 gates, ticket, steps, unused;
  u64 longest, work, stripe;
  Arithmetic arithmetic;
  Program program;
  Step batch[BATCH_STEPS];
  u64 operands[BATCH_OPERANDS];
  Side sides[MAX_RANKS];
  u64 strides[MAX_RANKS];
};

struct Finite {
  HostLink host;
  u64 address, bytes, element_bytes, first_element, mask, lowest, signs, is_input, number, call[3];
};

struct Norm {
  u64 sums, residual, weight, rows;
  u32 length;
  float epsilon;
  Family family;
  u32 unused;
};

struct Quantized {
  u64 *finished;
  u64 count;
  u32 sources, exact, keeps_errors;
  Family family;
  u64 operands[MAX_RANKS + 1];
};

struct Link {
  u64 head;
  struct {
    u64 length_and_type, offer;
  } headers[FIFO_SLOTS];
  u64 gap[7], tail, end[15];
};

struct Message {
  u64 address, bytes, offer;
  u32 kind, accepted_types;
};

struct ProxyFlags {
  u64 posted, gate;
};

struct Connection {
  u8 peer, sends, first, messages;
  u32 queue;
  u64 proxy_slots;
};

struct Exchange {
  u32 channels, slot_bytes;
  SendPart send_part;
  u32 unused;
  u64 links, fifos;
  ProxyFlags *proxy_flags;
  u64 proxy_slot_bytes;
  Ranks group;
  Connection connections[CONNECTIONS];
  Message messages[CONNECTIONS];
};

struct HandoffStep {
  u64 from, to, bytes;
};

struct Handoff {
  u64 *finished;
  u64 count;
  HandoffStep steps[HANDOFF_STEPS];
};
