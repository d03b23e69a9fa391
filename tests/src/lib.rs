//! What the tests and benchmarks share.

mod does_not_compile;
pub mod null;
pub mod soft;
