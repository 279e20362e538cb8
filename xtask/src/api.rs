//! Checks that the released public Rust API still stands.
//!
//! An API is a set of lines, and each line is a promise to its users. `public-api` renders one for
//! each item. Further lines list the members of whatever a user can match, build or implement in
//! full, because a new member there breaks the user's code.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rustdoc_types::{Attribute, Crate, Id, Item, ItemEnum, StructKind, VariantKind};

use crate::shell::{self, Run, cargo};

#[derive(Args)]
pub(crate) struct Options {
    /// Record today's API as the released one
    #[arg(long)]
    record: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if !options.record {
        return check();
    }
    let api = Api::read(&document_workspace()?)?;
    let text: String = api.lines.iter().map(|line| format!("{line}\n")).collect();
    Ok(fs::write(RELEASED, text)?)
}

/// Fails if a line of the released API no longer holds.
pub(crate) fn check() -> Result<()> {
    let released = fs::read_to_string(RELEASED)?;
    let broken = Api::read(&document_workspace()?)?.broken_lines(&released);
    ensure!(broken.is_empty(), "these lines of {RELEASED} no longer hold:\n{}", broken.join("\n"));
    eprintln!("xtask: all {} lines of {RELEASED} hold", released.lines().count());
    Ok(())
}

/// Runs rustdoc, and returns the JSON file of each released crate.
fn document_workspace() -> Result<Vec<PathBuf>> {
    // The whole workspace selects the same features as clippy does, so its builds are reused.
    cargo("doc --quiet --workspace --lib --no-deps --locked")
        .env("RUSTDOC", shell::root().join("xtask/rustdoc-unstable"))
        .env("RUSTDOCFLAGS", RUSTDOC_FLAGS)
        .run()?;
    Ok(CRATES.map(|name| shell::target().join(format!("doc/{name}.json"))).into())
}

#[derive(Default)]
struct Api {
    lines: BTreeSet<String>,
    /// Maps the path of each type's definition, which may be private, to a public path.
    public_paths: BTreeMap<String, String>,
    /// Maps each public path of a type to the one that `lines` use for it.
    aliases: BTreeMap<String, String>,
}

impl Api {
    fn read(files: &[PathBuf]) -> Result<Self> {
        let mut api = Self::default();
        for file in files {
            api.add_crate(file).with_context(|| format!("cannot read {}", file.display()))?;
        }
        // rustdoc names a type of another crate by the module that defines it.
        let lines = api.lines.iter().map(|line| replace_paths(line, &api.public_paths));
        api.lines = lines.map(|line| replace_paths(&line, &api.aliases)).collect();
        Ok(api)
    }

    fn add_crate(&mut self, file: &Path) -> Result<()> {
        let docs: Crate = serde_json::from_slice(&fs::read(file)?)?;
        let rendered =
            public_api::Builder::from_rustdoc_json(file).omit_blanket_impls(true).build()?;
        for public in rendered.items() {
            let item = &docs.index[&public.id()];
            let parent = public.parent_id().and_then(|id| docs.index.get(&id));
            if !is_promise(item, parent) {
                continue;
            }
            // The member lists say what is exhaustive, and dropping the attribute breaks nobody.
            let line = public.to_string().replace("#[non_exhaustive] ", "");
            if let Some(path) = words(&line).find(|word| word.contains("::")) {
                self.add_public_path(&docs, item, path);
                self.lines.extend(member_list(&docs, item, path));
                if matches!(&item.inner, ItemEnum::Trait(inner) if inner.is_dyn_compatible) {
                    self.lines.insert(format!("dyn-compatible trait {path}"));
                }
            }
            self.lines.insert(line);
        }
        Ok(())
    }

    fn add_public_path(&mut self, docs: &Crate, item: &Item, path: &str) {
        use ItemEnum::{Enum, Struct, Trait, TypeAlias, Union};
        if matches!(item.inner, Enum(_) | Struct(_) | Trait(_) | TypeAlias(_) | Union(_))
            && let Some(definition) = docs.paths.get(&item.id)
        {
            let first = self.public_paths.entry(definition.path.join("::"));
            let first = first.or_insert_with(|| path.to_owned());
            self.aliases.insert(path.to_owned(), first.clone());
        }
    }

    /// Returns the released lines that no longer hold.
    fn broken_lines(&self, released: &str) -> Vec<String> {
        let is_broken = |line: &&str| !self.holds(&replace_paths(line, &self.aliases));
        released.lines().filter(is_broken).map(str::to_owned).collect()
    }

    fn holds(&self, line: &str) -> bool {
        // A required item may gain a default.
        if let Some((name, released)) = required_items(line) {
            let mut traits = self.lines.iter().filter_map(|line| required_items(line));
            return traits.any(|(other, required)| other == name && required.is_subset(&released));
        }
        self.lines.contains(line) || self.lines.contains(&line.replace("pub fn ", "pub const fn "))
    }
}

/// Tells whether users may rely on an item's line, and no other line implies it.
fn is_promise(item: &Item, parent: Option<&Item>) -> bool {
    match (&item.inner, parent.map(|parent| &parent.inner)) {
        (ItemEnum::Impl(block), _) => block.trait_.as_ref().is_some_and(|implemented| {
            let name = implemented.path.rsplit("::").next().unwrap_or_default();
            if block.is_synthetic {
                !block.is_negative && AUTO_TRAITS.contains(&name)
            } else {
                name != "StructuralPartialEq"
            }
        }),
        (ItemEnum::Function(_), Some(ItemEnum::Impl(block))) => block.trait_.is_none(),
        _ => true,
    }
}

/// Returns a line that lists an item's members, if a user's code may have to name them all.
fn member_list(docs: &Crate, item: &Item, path: &str) -> Option<String> {
    if item.attrs.contains(&Attribute::NonExhaustive) {
        return None;
    }
    let (kind, members): (_, Vec<Id>) = match &item.inner {
        ItemEnum::Enum(inner) if !inner.has_stripped_variants => {
            ("variants of", inner.variants.clone())
        }
        ItemEnum::Struct(inner) => match &inner.kind {
            StructKind::Unit => ("fields of", Vec::new()),
            StructKind::Tuple(fields) => {
                ("fields of", fields.iter().copied().collect::<Option<_>>()?)
            }
            StructKind::Plain { fields, has_stripped_fields: false } => {
                ("fields of", fields.clone())
            }
            StructKind::Plain { .. } => return None,
        },
        ItemEnum::Variant(inner) => match &inner.kind {
            VariantKind::Struct { fields, .. } => ("fields of", fields.clone()),
            // The variant's line already shows its fields.
            VariantKind::Plain | VariantKind::Tuple(_) => ("fields of", Vec::new()),
        },
        ItemEnum::Trait(inner) => {
            let required = inner.items.iter().filter(|id| is_required(&docs.index[id]));
            (REQUIRED, required.copied().collect())
        }
        _ => return None,
    };
    let mut names: Vec<_> = members.iter().filter_map(|id| docs.index[id].name.clone()).collect();
    // Order shows in the discriminants of an enum, and in a layout that `repr` has fixed.
    let has_repr = item.attrs.iter().any(|attribute| matches!(attribute, Attribute::Repr(_)));
    if !has_repr && !matches!(item.inner, ItemEnum::Enum(_)) {
        names.sort();
    }
    Some(format!("{kind} {path} = [{}]", names.join(", ")))
}

fn is_required(trait_item: &Item) -> bool {
    match &trait_item.inner {
        ItemEnum::Function(function) => !function.has_body,
        ItemEnum::AssocConst { value, .. } => value.is_none(),
        ItemEnum::AssocType { type_, .. } => type_.is_none(),
        _ => false,
    }
}

/// Parses a trait's member list into the trait's path and its required items.
fn required_items(line: &str) -> Option<(&str, BTreeSet<&str>)> {
    let (path, items) = line.strip_prefix(REQUIRED)?.split_once(" = ")?;
    Some((path, words(items).collect()))
}

/// Replaces each path, or its longest prefix, that `replacements` has.
fn replace_paths(line: &str, replacements: &BTreeMap<String, String>) -> String {
    let replace = |piece: &str| {
        let path = piece.trim_end_matches(is_separator).trim_end_matches(':');
        let mut ends =
            [path.len()].into_iter().chain(path.rmatch_indices("::").map(|(end, _)| end));
        ends.find_map(|end| Some(format!("{}{}", replacements.get(&path[..end])?, &piece[end..])))
            .unwrap_or_else(|| piece.to_owned())
    };
    line.split_inclusive(is_separator).map(replace).collect()
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split(is_separator).map(|word| word.trim_end_matches(':')).filter(|word| !word.is_empty())
}

fn is_separator(character: char) -> bool {
    !character.is_alphanumeric() && !matches!(character, '_' | ':')
}

const RELEASED: &str = "xtask/released-api.txt";
const CRATES: [&str; 5] =
    ["guard_common", "guard_engine", "guard_verdict", "guard_user", "gpu_verdict"];
const AUTO_TRAITS: [&str; 3] = ["Send", "Sync", "Unpin"];
const REQUIRED: &str = "required items of";
const RUSTDOC_FLAGS: &str = "-Zunstable-options --output-format=json --cap-lints=allow";

#[cfg(test)]
mod tests;
