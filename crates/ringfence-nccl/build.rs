fn main() {
    // `nodelete` keeps the code mapped after a `dlclose`, since our threads may still run it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl.so.2,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
