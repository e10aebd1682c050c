//! Reading and validating one audience's Cedar text.

use std::{
    collections::{BTreeSet, HashMap},
    fmt::Write,
};

use cedar_policy::{PolicyId, PolicySet, PrincipalConstraint, Schema, ValidationMode, Validator};

use crate::Risk;

pub const MAX_POLICY_BYTES: usize = 3 << 20;
const MAX_ACTIONS: usize = 500;
/// Cedar recurses over both, so they are bounded before it sees the text.
const MAX_NESTING: usize = 32;
const MAX_OPERATORS: usize = 1000;
/// Cedar reads `e is T in x` as two copies of `e`, so each one that is nested doubles the work.
const MAX_TYPE_TESTS: usize = 4;
const COMPILER_STACK_BYTES: usize = 256 << 20;
const LOW_RISK: &str = "low_risk";

/// What policies are validated against, with an action for each name that they use.
///
/// `tenant` is declared as always there, so that reading a missing one is an error, which denies.
pub const SCHEMA: &str = "\
entity Workload { id: String, trust_domain: String, path: String, tenant: String } tags String;
entity Resource { tenant: String } tags String;
type Call = { audience: String };
";

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct PolicyError(String);

/// One version of an audience's policy, ready to evaluate.
#[derive(Debug)]
pub struct Policy {
    /// Cedar's cost is linear in a set, so the rules that name their caller are kept apart by caller.
    pub(crate) by_caller: HashMap<String, PolicySet>,
    pub(crate) for_anyone: PolicySet,
    actions: BTreeSet<String>,
    low_risk: BTreeSet<String>,
    rules: usize,
}

impl Policy {
    /// For text that was validated when it was set. It blocks, for about 20 µs a rule.
    pub fn parse(text: &str) -> Result<Self, PolicyError> {
        let text = &Self::normalize(text)?;
        on_a_deep_stack(|| Self::index(text, &read(text)?))
    }

    /// Also checks the text against [`SCHEMA`].
    pub fn validate(text: &str) -> Result<Self, PolicyError> {
        let text = &Self::normalize(text)?;
        on_a_deep_stack(|| {
            let set = read(text)?;
            let policy = Self::index(text, &set)?;
            if let Some((rule, pitfall)) = set.policies().find_map(|rule| Some((rule, crate::pitfalls::find(rule)?))) {
                return Err(in_rule(text, rule.id(), pitfall));
            }
            let result = Validator::new(policy.schema()?).validate(&set, ValidationMode::Strict);
            let first =
                result.validation_errors().map(|error| (offset_of(error), error)).min_by_key(|(offset, _)| *offset);
            first.map_or(Ok(policy), |(_, error)| Err(located(text, error)))
        })
    }

    /// The text as it is stored and read: without a BOM, and with plain line ends.
    pub fn normalize(text: &str) -> Result<String, PolicyError> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        if text.len() > MAX_POLICY_BYTES { Err(PolicyError("a policy is at most 3 MiB long".into())) } else { Ok(text) }
    }

    /// An action is high-risk unless some rule is annotated `@low_risk("ItsName")`.
    pub fn risk(&self, action: &str) -> Risk {
        if self.low_risk.contains(action) { Risk::Low } else { Risk::High }
    }

    /// The actions that the text names.
    pub fn actions(&self) -> impl Iterator<Item = (&str, Risk)> {
        self.actions.iter().map(|action| (action.as_str(), self.risk(action)))
    }

    pub fn rules(&self) -> usize {
        self.rules
    }

    fn index(text: &str, set: &PolicySet) -> Result<Self, PolicyError> {
        let (by_caller, for_anyone) = (HashMap::new(), PolicySet::new());
        let mut policy = Self { by_caller, for_anyone, actions: BTreeSet::new(), low_risk: BTreeSet::new(), rules: 0 };
        for rule in set.policies() {
            for entity in rule.entity_literals() {
                let name = entity.id().unescaped();
                match entity.type_name().basename() {
                    "Action" => _ = policy.actions.insert(name.into()),
                    // A misspelt ID in a `forbid` would silently forbid nobody.
                    "Workload" if let Err(error) = name.parse::<bonafide_core::SpiffeId>() => {
                        return Err(in_rule(text, rule.id(), format!("the caller {:?}: {error}", shortened(name))));
                    }
                    _ => {}
                }
            }
            policy.low_risk.extend(low_risk_names(rule).map(String::from));
            let home = match rule.principal_constraint() {
                PrincipalConstraint::Eq(caller) => policy.by_caller.entry(caller.id().unescaped().into()).or_default(),
                _ => &mut policy.for_anyone,
            };
            home.add(rule.clone()).map_err(|error| PolicyError(error.to_string()))?;
            policy.rules += 1;
        }
        for rule in set.policies() {
            if let Some(unknown) = low_risk_names(rule).find(|name| !policy.actions.contains(*name)) {
                let message = format!("@{LOW_RISK} names {:?}, which no rule has as an action", shortened(unknown));
                return Err(in_rule(text, rule.id(), message));
            }
        }
        if policy.actions.len() > MAX_ACTIONS {
            return Err(PolicyError(format!("a policy names at most {MAX_ACTIONS} actions")));
        }
        Ok(policy)
    }

    fn schema(&self) -> Result<Schema, PolicyError> {
        let mut text = SCHEMA.to_owned();
        // The empty name stands for every action that the text does not name.
        for action in self.actions.iter().map(String::as_str).filter(|name| !name.is_empty()).chain([""]) {
            let name = action.escape_debug();
            let _ = writeln!(
                text,
                "action \"{name}\" appliesTo {{ principal: Workload, resource: Resource, context: Call }};"
            );
        }
        Schema::from_cedarschema_str(&text).map(|(schema, _)| schema).map_err(|error| PolicyError(error.to_string()))
    }
}

/// Cedar's own lookup runs its parser on `name` each time, which costs as much as a decision.
pub(crate) fn annotation<'a>(rule: &'a cedar_policy::Policy, name: &str) -> Option<&'a str> {
    rule.annotations().find_map(|(key, value)| (key == name).then_some(value))
}

fn low_risk_names(rule: &cedar_policy::Policy) -> impl Iterator<Item = &str> {
    annotation(rule, LOW_RISK).into_iter().flat_map(|names| names.split(',')).map(str::trim)
}

fn shortened(name: &str) -> String {
    name.chars().take(300).collect()
}

fn on_a_deep_stack<T: Send>(work: impl FnOnce() -> Result<T, PolicyError> + Send) -> Result<T, PolicyError> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, work);
        let thread =
            thread.map_err(|error| PolicyError(format!("can't start a thread to read the policy: {error}")))?;
        thread.join().unwrap_or_else(|_| Err(PolicyError("Cedar failed on this policy".into())))
    })
}

fn read(text: &str) -> Result<PolicySet, PolicyError> {
    check_depth(text)?;
    let set: PolicySet = text.parse().map_err(|errors: cedar_policy::ParseErrors| located(text, &errors))?;
    if let Some(template) = set.templates().next() {
        let message = "the rule has a slot such as ?principal; templates are not supported";
        return Err(in_rule(text, template.id(), message.into()));
    }
    Ok(set)
}

fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1
}

fn offset_of(error: &dyn miette::Diagnostic) -> Option<usize> {
    Some(error.labels()?.next()?.offset())
}

fn located(text: &str, error: &dyn miette::Diagnostic) -> PolicyError {
    let line = offset_of(error).map_or(String::new(), |offset| format!("line {}: ", line_at(text, offset)));
    let expected = error.labels().and_then(|mut labels| labels.next()?.label().map(String::from));
    let advice = expected
        .or_else(|| error.help().map(|help| help.to_string()))
        .map_or(String::new(), |help| format!("; {help}"));
    PolicyError(format!("{line}{:.500}{advice:.500}", error.to_string()))
}

/// An error at the line where a rule begins. Cedar numbers the rules of a text: `policy0`, `policy1` and so on.
fn in_rule(text: &str, id: &PolicyId, message: String) -> PolicyError {
    let number = id.to_string().strip_prefix("policy").and_then(|number| number.parse().ok()).unwrap_or(0);
    let mut signs = signs(text);
    signs.by_ref().filter(|(_, byte)| *byte == b';').take(number).for_each(drop);
    PolicyError(format!("line {}: {message}", line_at(text, signs.next().map_or(0, |(offset, _)| offset))))
}

/// The bytes outside strings, comments and white space, each with its offset.
fn signs(text: &str) -> impl Iterator<Item = (usize, u8)> {
    let mut bytes = text.bytes().enumerate().peekable();
    std::iter::from_fn(move || {
        loop {
            match bytes.next()? {
                (_, b'/') if bytes.next_if(|(_, next)| *next == b'/').is_some() => {
                    bytes.find(|(_, byte)| *byte == b'\n');
                }
                (_, b'"') => {
                    while bytes.find(|(_, byte)| matches!(byte, b'"' | b'\\')).is_some_and(|(_, byte)| byte == b'\\') {
                        bytes.next();
                    }
                }
                (_, byte) if byte.is_ascii_whitespace() => {}
                sign => return Some(sign),
            }
        }
    })
}

/// Bounds how deep any one rule's syntax tree can be.
fn check_depth(text: &str) -> Result<(), PolicyError> {
    let (mut nesting, mut operators, mut type_tests) = (0usize, 0, 0);
    let is_word_at = |offset: usize, word: &[u8]| {
        let (before, rest) = text.as_bytes().split_at(offset);
        let is_letter = |byte: Option<&u8>| byte.is_some_and(|byte| byte.is_ascii_alphabetic() || *byte == b'_');
        rest.starts_with(word) && !is_letter(before.last()) && !is_letter(rest.get(word.len()))
    };
    for (offset, byte) in signs(text) {
        match byte {
            b'i' if is_word_at(offset, b"if") => operators += 1,
            b'i' if is_word_at(offset, b"is") => type_tests += 1,
            b'(' | b'[' | b'{' => (nesting, operators) = (nesting + 1, operators + 1),
            b')' | b']' | b'}' => nesting = nesting.saturating_sub(1),
            b';' => (operators, type_tests) = (0, 0),
            b'.' | b'+' | b'-' | b'*' | b'/' | b'%' | b'&' | b'|' | b'!' | b'<' | b'>' | b'=' => operators += 1,
            _ => {}
        }
        if nesting > MAX_NESTING || operators > MAX_OPERATORS || type_tests > MAX_TYPE_TESTS {
            let line = line_at(text, offset);
            return Err(PolicyError(format!(
                "line {line}: a rule nests at most {MAX_NESTING} deep, and has at most {MAX_OPERATORS} operator signs \
                 and {MAX_TYPE_TESTS} uses of `is`; split it, or use a set"
            )));
        }
    }
    Ok(())
}
