//! The NCCL library, for tests. Cargo builds no `cdylib` for them by itself.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// `TEST_LIBNCCL` may give the absolute path of one that is built already.
pub static LIBNCCL: LazyLock<PathBuf> = LazyLock::new(|| {
    let library = std::env::var_os("TEST_LIBNCCL").map_or_else(build, PathBuf::from);
    // The loader looks for it by its soname.
    let _ = std::os::unix::fs::symlink(
        library.file_name().unwrap(),
        library.with_file_name("libnccl.so.2"),
    );
    library
});

fn build() -> PathBuf {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    stdout_of(
        Command::new(env!("CARGO"))
            .args(["build", "-p", "ringfence-nccl", "--target-dir"])
            .arg(target),
    );
    target.join("debug/libnccl.so")
}

/// A C compiler that finds our header, and links its output to our library.
pub fn cc(output: &Path) -> Command {
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Wextra", "-Werror", "-pthread", "-o"]).arg(output);
    cc.arg(concat!("-I", env!("CARGO_MANIFEST_DIR"), "/../ringfence-nccl/include"));
    cc.arg("-Wl,--no-as-needed").arg(&*LIBNCCL);
    cc.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(LIBNCCL.parent().unwrap());
    cc
}

#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{command:?}: {}\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}
