//! Sizes that hold for callers and upstreams alike. docs/limits.md lists them.

pub const MAX_HEAD_BYTES: u32 = 64 << 10;
/// `h2` refuses a head of exactly the size that it is given.
pub const HEADER_LIST_BYTES: u32 = MAX_HEAD_BYTES + 1;
/// For one caller's HTTP/2 connection.
pub const MAX_STREAMS: u32 = 256;
pub const STREAM_WINDOW_BYTES: u32 = 1 << 20;
/// What one caller's HTTP/2 connection can make us hold. Several of its uploads may stall before the others do.
pub const CALLER_WINDOW_BYTES: u32 = 8 << 20;
