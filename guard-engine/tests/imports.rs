//! Imports point down: a module uses only those that lie below it.

use std::fs;
use std::path::Path;

/// The engine's modules, from the bottom up.
const FLOORS: &str = "prefetch wire wildcard caller memory task schema detect text dialect flows \
                      policy check rehearsal error cors quarantine host entities gate request exchange session trial";

#[test]
fn no_module_imports_one_above_it() {
    let floor = |module: &str| FLOORS.split(' ').position(|listed| listed == module);
    let import = regex::Regex::new(r"crate::(\w+)").unwrap();
    let mut imports = 0;
    for entry in fs::read_dir("src").unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if module == "lib" {
            continue;
        }
        assert!(floor(module).is_some(), "{module} has no place in FLOORS");
        for found in import.captures_iter(&code(&path)) {
            let is_below = floor(&found[1]).is_some_and(|used| Some(used) <= floor(module));
            assert!(is_below, "{module} imports {}", &found[0]);
            imports += 1;
        }
    }
    assert!(imports > 100, "{imports}");
}

/// The text of a file or of all files in a folder, less their tests.
fn code(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text =
        if path.ends_with("tests.rs") { String::new() } else { fs::read_to_string(path).unwrap() };
    text.split("#[cfg(test)]").next().unwrap().to_owned()
}
