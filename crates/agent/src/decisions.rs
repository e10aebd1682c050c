//! What deciding needs: compiled policies and the decision log. Neither exists until a decision is asked for.

use std::{
    collections::HashMap,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use bonafide_core::{
    Now,
    migration::Migration,
    policy::{AudiencePolicy, PolicyTexts},
};
use bonafide_policy::{Allowed, Counts, Decision, DecisionLog, Denial, NextSink, Policies, Tracker};
use bonafide_sink::Sink;
use parking_lot::Mutex;
use tokio::signal::unix::Signal;
use tonic::Status;

use crate::agent::Agent;

/// The policies of the node's audiences, and the compiled form of those that have been asked for since they changed.
#[derive(Default)]
pub struct NodePolicies {
    texts: Arc<PolicyTexts>,
    compiled: HashMap<String, Arc<Policies>>,
    pub tracker: Arc<Tracker>,
}

impl NodePolicies {
    pub fn replace(&mut self, texts: Arc<PolicyTexts>) {
        if !Arc::ptr_eq(&self.texts, &texts) {
            self.compiled.retain(|name, _| texts.get(name).is_some_and(|new| self.texts.get(name) == Some(new)));
            self.tracker.follow(&texts);
            self.tracker.put_in_force(&texts);
            self.texts = texts;
        }
    }

    /// Those that concern the node, each with its audience.
    pub fn migrations(&self) -> impl Iterator<Item = (&String, &Arc<Migration>)> {
        self.texts.iter().flat_map(|(audience, text)| text.migrations.iter().map(move |one| (audience, one)))
    }

    pub fn texts(&self) -> Arc<PolicyTexts> {
        self.texts.clone()
    }

    pub fn text(&self, audience: &str) -> AudiencePolicy {
        self.texts.get(audience).cloned().unwrap_or_default()
    }

    /// That audience alone, and always its present version.
    pub fn compiled(&self, audience: &str) -> Option<Arc<Policies>> {
        self.compiled.get(audience).cloned()
    }

    /// Keeps what was compiled from `text`, unless the policy has changed meanwhile.
    fn keep(&mut self, audience: String, text: &AudiencePolicy, policies: Policies) {
        if self.text(&audience) == *text {
            self.compiled.insert(audience, Arc::new(policies));
        }
    }
}

#[derive(Default)]
pub struct Decisions {
    /// `None` for standard output.
    path: Option<PathBuf>,
    sink: NextSink,
    log: Mutex<Option<DecisionLog>>,
    /// However many calls wait, one thread prepares for them.
    preparing: Arc<tokio::sync::Mutex<()>>,
}

impl Decisions {
    /// The file is opened now, so that a wrong path stops the agent rather than its first decision.
    pub fn logged_to(path: Option<&Path>) -> anyhow::Result<Self> {
        let decisions = Self { path: path.map(PathBuf::from), ..Self::default() };
        decisions.open()?;
        Ok(decisions)
    }

    fn open(&self) -> anyhow::Result<()> {
        self.sink.set(Sink::open(self.path.as_deref().unwrap_or(Path::new("-")))?);
        Ok(())
    }

    pub fn has_started(&self) -> bool {
        self.log.lock().is_some()
    }

    fn start(&self) -> io::Result<()> {
        if !self.has_started() {
            let log = DecisionLog::following(self.sink.clone())?;
            *self.log.lock() = Some(log);
        }
        Ok(())
    }

    pub fn enforce(&self, decision: &Arc<Decision>, now: Now) -> Result<Allowed, Denial> {
        self.log.lock().as_ref().map_or(Err(Denial::NotRecorded), |log| log.enforce(decision, now))
    }

    pub fn counts(&self) -> Option<Counts> {
        self.log.lock().as_ref().map(DecisionLog::counts)
    }

    /// Writes what is left. Nothing is allowed afterwards.
    pub fn close(&self) {
        let log = self.log.lock().take();
        drop(log);
    }
}

/// Opens the log again at each signal, so that it can be rotated.
pub async fn reopen_on(mut hangups: Signal, agent: Arc<Agent>) {
    while hangups.recv().await.is_some() {
        let agent = agent.clone();
        let opened = tokio::task::spawn_blocking(move || agent.decisions.open()).await;
        match opened.map_err(anyhow::Error::from).flatten() {
            Ok(()) => tracing::info!("reopened the decision log"),
            Err(error) => tracing::error!(reason = format!("{error:#}"), "the old decision log stays in use"),
        }
    }
}

/// Starts the log and compiles `audience`'s policy, off the runtime's thread. The work is kept even if the caller
/// gives up, as Envoy does after 200 ms.
pub async fn prepare(agent: &Arc<Agent>, audience: Option<String>) -> Result<(), Status> {
    let (agent, turn) = (agent.clone(), agent.decisions.preparing.clone().lock_owned().await);
    let work = move || {
        let _turn = turn;
        if let Some(audience) = audience.filter(|name| agent.state.lock().policies.compiled(name).is_none()) {
            let text = agent.state.lock().policies.text(&audience);
            let (texts, tracker) =
                ([(audience.clone(), text.clone())].into(), agent.state.lock().policies.tracker.clone());
            let policies = Policies::compile_tracked(&texts, &Policies::default(), &tracker);
            agent.state.lock().policies.keep(audience, &text, policies);
        }
        agent.decisions.start()
    };
    let done = tokio::task::spawn_blocking(work).await.map_err(io::Error::other).flatten();
    done.map_err(|error| Status::unavailable(format!("the agent can't prepare for decisions: {error}")))
}

#[cfg(test)]
mod tests {
    use bonafide_core::policy::PolicyText;

    use super::*;

    fn version(version: u64) -> AudiencePolicy {
        AudiencePolicy { active: Some(PolicyText { version, text: "".into() }), ..AudiencePolicy::default() }
    }

    #[test]
    fn a_compiled_policy_never_outlives_its_text() {
        let texts = |of_a| Arc::new([("a".into(), version(of_a)), ("b".into(), version(1))].into());
        let mut policies = NodePolicies::default();
        policies.replace(texts(1));
        for audience in ["a", "b"] {
            policies.keep(audience.into(), &version(1), Policies::default());
        }
        policies.replace(texts(2));
        // A compilation that began before the change ends after it.
        policies.keep("a".into(), &version(1), Policies::default());
        assert!(policies.compiled("a").is_none() && policies.compiled("b").is_some());
    }
}
