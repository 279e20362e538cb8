//! Each case edits a small library, and compares what rustdoc says of it before and after.

use std::process::Command;

use super::*;

const LIBRARY: &str = "
    mod private { pub struct Session { pub(crate) id: u8 } }
    pub use private::Session;
    impl Session { pub fn open(id: u8) -> Self { Self { id } } }
    pub mod check { pub enum Verdict { Pass, Fail { score: f32 } } }
    #[non_exhaustive] pub enum Action { Mask }
    #[derive(Clone)] pub struct Limits { pub bytes: u64 }
    #[non_exhaustive] pub struct Record { pub time: u64 }
    pub trait Check { fn ask(&self) -> check::Verdict; fn close(&self) {} }
    pub fn version() {}
";

/// Writes a crate into `folder`, and returns its JSON file. It may use a compiled `library` there.
fn document(folder: &Path, name: &str, source: &str) -> PathBuf {
    let file = folder.join(format!("{name}.rs"));
    fs::write(&file, source).unwrap();
    Command::new(shell::root().join("xtask/rustdoc-unstable"))
        .args(RUSTDOC_FLAGS.split(' '))
        .args(["--edition=2024", "--extern=library", "-L"])
        .args([folder, &file, Path::new("--out-dir"), folder])
        .run()
        .unwrap();
    file.with_extension("json")
}

fn api_of(library: &str) -> Api {
    let folder = tempfile::tempdir().unwrap();
    Api::read(&[document(folder.path(), "library", library)]).unwrap()
}

/// Returns `None` on a toolchain whose rustdoc may write another format.
fn released() -> Option<String> {
    if crate::tools::rust_version().unwrap() != crate::ebpf::RUST {
        let reason = format!("rustdoc's JSON is read only on Rust {}", crate::ebpf::RUST);
        assert!(std::env::var_os("CI").is_none(), "{reason}");
        eprintln!("NOT RUN: {reason}");
        return None;
    }
    Some(Vec::from_iter(api_of(LIBRARY).lines).join("\n"))
}

fn broken_by(released: &str, from: &str, to: &str) -> Vec<String> {
    assert!(LIBRARY.contains(from), "{from}");
    api_of(&LIBRARY.replace(from, to)).broken_lines(released)
}

#[test]
fn a_breaking_change_fails() {
    let Some(released) = released() else { return };
    for (from, to, expected) in [
        ("pub fn version() {}", "", "pub fn library::version()"),
        ("open(id: u8)", "open(id: u8, more: u8)", "library::Session::open"),
        ("pub mod check", "pub use check::Verdict; mod check", "pub enum library::check::Verdict"),
        ("#[derive(Clone)]", "", "Clone for library::Limits"),
        ("Pass,", "Pass, Unsure,", "variants of library::check::Verdict"),
        ("pub enum Verdict", "#[non_exhaustive] pub enum Verdict", "variants of"),
        ("score: f32", "score: f32, why: u8", "fields of library::check::Verdict::Fail"),
        ("pub bytes: u64", "pub bytes: u64, pub more: u8", "fields of library::Limits"),
        ("pub bytes: u64", "pub bytes: u64, hidden: u8", "fields of library::Limits"),
        ("fn close(&self) {}", "fn close(&self) {} fn more(&self);", "required items of"),
        ("fn close(&self) {}", "fn close(&self);", "required items of library::Check"),
        ("fn close(&self) {}", "fn close(&self) {} fn more<T>(&self) {}", "dyn-compatible"),
        ("pub time: u64", "pub time: u64, hidden: std::rc::Rc<u8>", "Send for library::Record"),
        ("pub time: u64", "pub time: u64, hidden: std::cell::Cell<u8>", "Sync for library::Record"),
    ] {
        let broken = broken_by(&released, from, to);
        assert!(broken.iter().any(|line| line.contains(expected)), "{to}: {broken:?}");
    }
}

#[test]
fn an_addition_or_a_private_move_passes() {
    let Some(released) = released() else { return };
    for (from, to) in [
        ("private", "elsewhere"),
        ("open(id: u8) -> Self { Self { id } }", "open(key: u8) -> Self { Self { id: key } }"),
        ("pub fn version() {}", "pub const fn version() {} pub fn more() {}"),
        ("pub mod check", "pub use check::Verdict; pub mod check"),
        ("Mask", "Mask, Abort"),
        ("pub time: u64", "pub time: u64, pub more: u8"),
        ("fn close(&self) {}", "fn close(&self) {} fn more(&self) {}"),
        ("-> check::Verdict;", "-> check::Verdict { check::Verdict::Pass }"),
    ] {
        assert_eq!(broken_by(&released, from, to), [""; 0], "{to}");
    }
}

#[test]
fn a_type_of_another_crate_goes_by_its_public_path() {
    if released().is_none() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let library = document(folder, "library", LIBRARY);
    Command::new("rustc")
        .args("--edition=2024 --crate-type=lib --emit=metadata --cap-lints=allow".split(' '))
        .args([&library.with_extension("rs"), Path::new("--out-dir"), folder])
        .run()
        .unwrap();
    let dependent = document(folder, "dependent", "pub fn serve(session: library::Session) {}");
    let api = Api::read(&[dependent, library]).unwrap();
    assert!(api.lines.contains("pub fn dependent::serve(library::Session)"), "{:?}", api.lines);
}
