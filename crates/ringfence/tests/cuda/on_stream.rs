//! The public calls on device memory, beyond those that the other tests use.

use ringfence::ReduceOp;

use crate::job::Job;

const COUNT: usize = 5;

#[test]
fn each_call_takes_its_count_and_root_as_documented() {
    Job::new(2).run(|me| {
        let (group, rank) = (me.everyone(), me.rank());
        let calls = group.on_stream(me.stream.handle() as _);
        let bytes = |blocks: &[u32]| -> Vec<u8> {
            blocks.iter().flat_map(|value| value.to_ne_bytes().repeat(COUNT)).collect()
        };
        // Each call gets these two blocks as its input, and as its output's first contents.
        let own = [[1, 2], [10, 20]][rank];
        let check =
            |expected: [[u32; 2]; 2],
             call: &dyn Fn(*mut u32, *mut u32) -> ringfence::Result<()>| {
                let [input, output] = [(); 2].map(|()| me.filled(2 * COUNT, 0));
                for buffer in [&input, &output] {
                    buffer.upload(0, &bytes(&own), &me.stream).unwrap();
                }
                call(input.address() as _, output.address() as _).unwrap();
                let mut found = vec![0; output.bytes()];
                output.download(0, &mut found, &me.stream).unwrap();
                assert_eq!(found, bytes(&expected[rank]));
            };
        // SAFETY: each buffer holds two blocks, and outlives the download that follows its call.
        unsafe {
            check([[1, 2], [11, 20]], &|from, to| calls.reduce(from, to, COUNT, ReduceOp::Sum, 1));
            check([[10, 2], [10, 20]], &|_, data| calls.broadcast(data, COUNT, 1));
            check([[1, 10], [1, 10]], &|from, to| calls.all_gather(from, to, COUNT));
            check([[10, 2], [40, 20]], &|from, to| {
                calls.reduce_scatter(from, to, COUNT, ReduceOp::Product)
            });
            check([[1, 10], [2, 20]], &|from, to| calls.all_to_all(from, to, COUNT));
        }
    });
}
