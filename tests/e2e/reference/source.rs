//! Reads a configuration file's keys off the structs that serde fills, since their comments exist only in the source.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use syn::{Attribute, Expr, ExprLit, Field, GenericArgument, Item, Lit, Meta, PathArguments, Token, Type, UseTree};

pub struct Key {
    pub name: String,
    pub help: String,
    pub flag: Option<String>,
    pub variable: Option<String>,
    pub is_required: bool,
    pub value: Value,
}

pub enum Value {
    /// By the name that the reference gives it.
    Plain(&'static str),
    OneOf(Vec<String>),
    List(Box<Value>),
    /// A table whose keys the user names.
    Map(Box<Value>),
    Table(Vec<Key>),
}

/// Each file that derives `Deserialize`, by its path in the checkout.
pub struct Source(BTreeMap<PathBuf, Vec<Item>>);

impl Source {
    pub fn read(checkout: &Path) -> Self {
        let (mut files, mut waiting) = (BTreeMap::new(), vec![checkout.join("crates"), checkout.join("src")]);
        while let Some(path) = waiting.pop() {
            if path.is_dir() {
                waiting.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                let text = fs::read_to_string(&path).unwrap();
                if text.contains("deny_unknown_fields") || text.contains("rename_all") {
                    files.insert(path.strip_prefix(checkout).unwrap().into(), syn::parse_file(&text).unwrap().items);
                }
            }
        }
        Self(files)
    }

    pub fn keys(&self, file: &str, name: &str) -> Vec<Key> {
        match self.value(Path::new(file), &syn::parse_str(name).unwrap()) {
            Value::Table(keys) => keys,
            _ => panic!("{file} has no table {name}"),
        }
    }

    fn value(&self, file: &Path, kind: &Type) -> Value {
        let Type::Path(kind) = kind else { panic!("{} has a field of an unusual type", file.display()) };
        let mut segments = kind.path.segments.iter().rev();
        let (last, module) = (segments.next().unwrap(), segments.next().map(|module| module.ident.to_string()));
        let inner = || match &last.arguments {
            PathArguments::AngleBracketed(arguments) => match arguments.args.last() {
                Some(GenericArgument::Type(inner)) => self.value(file, inner),
                _ => panic!("{} holds no type", last.ident),
            },
            _ => panic!("{} holds no type", last.ident),
        };
        match last.ident.to_string().as_str() {
            "Option" | "Arc" | "Box" | "Spanned" => inner(),
            "Vec" | "BTreeSet" | "HashSet" => Value::List(inner().into()),
            "BTreeMap" | "HashMap" => Value::Map(inner().into()),
            "Attributes" => Value::Map(Value::Plain("string").into()),
            "Lists" => Value::Map(Value::List(Value::Plain("string").into()).into()),
            "bool" => Value::Plain("boolean"),
            "Span" | "Length" => Value::Plain("duration"),
            "Moment" => Value::Plain("time"),
            "PathBuf" => Value::Plain("path"),
            "i32" | "i64" | "u8" | "u16" | "u32" | "u64" | "usize" | "NonZeroU32" => Value::Plain("integer"),
            name => match self.definition(file, module, name) {
                Some((file, item)) => self.defined(file, item),
                None => Value::Plain("string"),
            },
        }
    }

    /// The nearest type of this name: in the file itself, in the module that it is taken from, or in the same crate.
    fn definition(&self, from: &Path, module: Option<String>, name: &str) -> Option<(&Path, &Item)> {
        let is_local = module.is_none();
        let module = module.or_else(|| {
            self.0[from].iter().find_map(|item| match item {
                Item::Use(import) => imported_from(&import.tree, "", name),
                _ => None,
            })
        });
        let module = module.as_deref().map(|module| module.trim_start_matches("bonafide_"));
        let items = self.0.iter().flat_map(|(file, items)| items.iter().map(move |item| (file.as_path(), item)));
        let named = items.filter(|(_, item)| match item {
            Item::Struct(item) => item.ident == name,
            Item::Enum(item) => item.ident == name,
            _ => false,
        });
        let nearness = |file: &Path| {
            let is_in_module = file.with_extension("").iter().any(|part| module.is_some_and(|module| part == module));
            (is_local && file == from, is_in_module, file.iter().take(2).eq(from.iter().take(2)))
        };
        named.filter(|(file, _)| nearness(file) != (false, false, false)).max_by_key(|(file, _)| nearness(file))
    }

    fn defined(&self, file: &Path, item: &Item) -> Value {
        let serde = match item {
            Item::Struct(item) => settings(&item.attrs, "serde"),
            Item::Enum(item) => settings(&item.attrs, "serde"),
            _ => BTreeMap::new(),
        };
        if let Some(written_as) = serde.get("try_from") {
            return self.value(file, &syn::parse_str(written_as).unwrap());
        }
        match item {
            Item::Enum(item) => {
                let joint = match serde.get("rename_all").map(String::as_str) {
                    Some("snake_case") => "_",
                    Some("kebab-case") => "-",
                    _ => "",
                };
                Value::OneOf(item.variants.iter().map(|variant| lowered(&variant.ident.to_string(), joint)).collect())
            }
            Item::Struct(item) if serde.contains_key("deny_unknown_fields") => {
                let has_defaults = serde.contains_key("default");
                Value::Table(item.fields.iter().filter_map(|field| self.key(file, field, has_defaults)).collect())
            }
            _ => Value::Plain("string"),
        }
    }

    fn key(&self, file: &Path, field: &Field, has_default: bool) -> Option<Key> {
        let (mut serde, mut arg) = (settings(&field.attrs, "serde"), settings(&field.attrs, "arg"));
        let name = field.ident.as_ref().filter(|_| !serde.contains_key("skip"))?.to_string();
        let is_optional = matches!(&field.ty, Type::Path(kind) if kind.path.segments[0].ident == "Option");
        let comments = field.attrs.iter().filter(|attribute| attribute.path().is_ident("doc"));
        let help: String = comments.map(|comment| literal(&comment.meta)).collect();
        Some(Key {
            help: help.trim().trim_end_matches('.').into(),
            flag: arg.remove("long").map(|long| if long.is_empty() { name.replace('_', "-") } else { long }),
            variable: arg.remove("env"),
            is_required: !(is_optional || has_default || serde.contains_key("default")),
            value: self.value(file, &field.ty),
            name: serde.remove("rename").unwrap_or(name),
        })
    }
}

/// The module from which a `use` takes `name`.
fn imported_from(tree: &UseTree, module: &str, name: &str) -> Option<String> {
    match tree {
        UseTree::Path(path) => imported_from(&path.tree, &path.ident.to_string(), name),
        UseTree::Group(group) => group.items.iter().find_map(|tree| imported_from(tree, module, name)),
        UseTree::Name(imported) if imported.ident == name => Some(module.into()),
        _ => None,
    }
}

/// What stands in each `#[owner(word, word = "text")]`.
fn settings(attributes: &[Attribute], owner: &str) -> BTreeMap<String, String> {
    let list = syn::punctuated::Punctuated::<Meta, Token![,]>::parse_terminated;
    let owned = attributes.iter().filter(|attribute| attribute.path().is_ident(owner));
    let all = owned.flat_map(|attribute| attribute.parse_args_with(list).unwrap());
    all.map(|setting| (setting.path().segments[0].ident.to_string(), literal(&setting))).collect()
}

fn literal(setting: &Meta) -> String {
    match setting.require_name_value().map(|pair| &pair.value) {
        Ok(Expr::Lit(ExprLit { lit: Lit::Str(text), .. })) => text.value(),
        _ => String::new(),
    }
}

fn lowered(name: &str, joint: &str) -> String {
    let letter = |(at, c): (usize, char)| format!("{}{c}", if at > 0 && c.is_uppercase() { joint } else { "" });
    name.char_indices().map(letter).collect::<String>().to_lowercase()
}
