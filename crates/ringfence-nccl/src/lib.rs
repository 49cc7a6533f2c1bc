//! `libnccl.so.2`: NCCL's C interface, on ringfence. `include/nccl.h` documents it.
//!
//! Every exported function trusts its pointers as far as C does: each is null, which is checked,
//! or valid for what the header says. Handles are numbers that are looked up, never followed.

mod abi;
mod api;
mod call;
mod comm;
mod error;
mod group;

// INTERIM: until the GPU executor lands, whose inherent methods take precedence.
#[allow(dead_code)]
trait Interim {
    unsafe fn enqueue(&self, _: &[ringfence::raw::Request], _: usize) -> ringfence::Result<()> {
        self.init_cuda(0)
    }
    fn cuda_algorithm(&self, _: &ringfence::raw::Request) -> String {
        String::new()
    }
    fn cuda_is_busy(&self) -> bool {
        false
    }
    fn init_cuda(&self, _: usize) -> ringfence::Result<()> {
        Err(ringfence::Error::new(ringfence::ErrorKind::Device, [], "no GPU executor yet"))
    }
}
impl Interim for ringfence::Communicator {}
unsafe fn order_streams(_: usize, _: usize, _: usize) -> ringfence::Result<()> {
    Err(ringfence::Error::new(ringfence::ErrorKind::Device, [], "no GPU executor yet"))
}
