//! One sequence of operations, done to the real programs and to the model side by side.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::accounts::Clock;
use super::checks::{self, Broken, Checked, ensure};
use super::driver::{Driver, report};
use super::logins::Logins;
use super::operation::{Gpus, Name, Operation, Request};
use super::process::{self, News};
use super::queue::Verdict;
use super::rules::Model;

const ANSWERS: &str = "a request is granted, refused or queued as the rules say";

pub struct Trial<'a, 'sim> {
    driver: &'a mut Driver<'sim>,
    /// How long to wait for what must happen. It only keeps a failure from hanging.
    patience: Duration,
    clock: Clock,
    logins: Logins,
    pub model: Model,
    /// The model as it was before this step.
    before: Model,
    /// The waiters that were served in this step.
    served: Vec<(Name, Gpus)>,
    /// The operations so far, with the one that has failed.
    pub done: Vec<Operation>,
}

impl<'a, 'sim> Trial<'a, 'sim> {
    pub fn new(driver: &'a mut Driver<'sim>, patience: Duration) -> Self {
        driver.reset();
        Self {
            driver,
            patience,
            clock: Clock::default(),
            logins: Logins::default(),
            model: Model::default(),
            before: Model::default(),
            served: Vec::new(),
            done: Vec::new(),
        }
    }

    /// Does an operation that the model admits, waits for all that follows from it, and checks.
    pub fn step(&mut self, operation: Operation) -> Checked {
        self.done.push(operation.clone());
        self.served.clear();
        self.model.step = self.clock.begin_step();
        self.before = self.model.clone();

        self.driver.perform(&operation, &self.before)?;
        self.model.apply(&operation);
        if let Operation::Ask(request) = &operation {
            self.await_answer(request)?;
        }
        let (status, asked) = self.settle()?;
        for name in self.before.evicted_waiters(&operation) {
            checks::dismissal(self.driver, name)?;
        }
        for name in self.ended() {
            self.driver.forget(name);
        }

        checks::processes(&self.model, self.driver)?;
        self.logins.check(&self.before, &operation, &self.model, self.driver)?;
        checks::quotas(&self.before, &self.model, &status)?;
        checks::warnings(&self.model, &status)?;
        checks::time_left(&self.model, self.driver, &status, &self.clock, asked)?;
        // Where the order itself changes within a step, more than one outcome is right.
        if let [(name, gpus)] = &self.served[..]
            && !self.model.config.is_fair
            && !operation.changes_settings()
        {
            checks::order(&self.before, &self.model, *name, gpus)?;
        }
        checks::usage(&self.model, self.driver, &self.clock)
    }

    /// A new request finds the host at rest, so it has only one right answer. If that is to wait,
    /// [`Self::settle`] sees it into the queue.
    fn await_answer(&mut self, request: &Request) -> Checked {
        let name = request.name;
        let verdict = self.model.first_verdict(name);
        if verdict == Verdict::Wait {
            return Ok(());
        }
        let waiting = Waiting::new(self.patience);
        loop {
            match (self.driver.process(name).news(), &verdict) {
                (News::Nothing, _) if !waiting.is_over() => waiting.pause(),
                (News::Started, Verdict::Grant(choice)) => {
                    let gpus = self.granted(request)?;
                    ensure!(choice.allows(&gpus), ANSWERS, "{name} got {gpus:?} for {choice:?}");
                    checks::preference(&self.model, name, choice, &gpus)?;
                    self.model.grant(name, &gpus);
                    return Ok(());
                }
                (News::Failed, Verdict::Refuse) => return self.refuse(name),
                (news, _) => return Err(self.wrong_answer(name, news, &verdict)),
            }
        }
    }

    /// Waits until all that the rules ask for has happened, and nothing more can. Returns the
    /// status of that moment, and when it was asked for.
    fn settle(&mut self) -> Result<(Value, Instant), Broken> {
        let waiting = Waiting::new(self.patience);
        loop {
            self.hear_waiters()?;
            let asked = Instant::now();
            match self.status_at_rest() {
                Ok(status) => return Ok((status, asked)),
                Err(broken) if waiting.is_over() => return Err(broken),
                Err(_) => {}
            }
            // This often is the cause, and waiting would not mend it.
            if waiting.is_long() {
                checks::nothing_else_has_ended(&self.model, self.driver)?;
            }
            waiting.pause();
        }
    }

    fn hear_waiters(&mut self) -> Checked {
        for waiter in self.model.queue.clone() {
            let name = waiter.request.name;
            let news = self.driver.process(name).news();
            let verdict = self.model.verdict(name);
            match news {
                News::Nothing => {}
                News::Started if self.before.is_waiting(name) => self.serve(&waiter.request)?,
                News::Failed if verdict == Verdict::Refuse => self.refuse(name)?,
                _ => return Err(self.wrong_answer(name, news, &verdict)),
            }
        }
        Ok(())
    }

    /// Several waiters may be served in one step, and we may hear of them in any order. So this
    /// asks only that the holders and the settings admit the grant.
    fn serve(&mut self, request: &Request) -> Checked {
        let name = request.name;
        let gpus = self.granted(request)?;
        // It may have read the settings just before this step changed them.
        let unchanged = self.model.with_settings_of(&self.before);
        let is_allowed = [&self.model, &unchanged].iter().any(|model| {
            model.unheld_choice(model.waiter(name)).is_some_and(|choice| choice.allows(&gpus))
        });
        if !is_allowed {
            checks::nothing_else_has_ended(&self.model, self.driver)?;
        }
        ensure!(is_allowed, "no hold, drain or pool is broken", "{name} got {gpus:?}");
        self.model.grant(name, &gpus);
        self.served.push((name, gpus));
        Ok(())
    }

    /// The GPUs that a request has got.
    fn granted(&mut self, request: &Request) -> Result<Gpus, Broken> {
        self.driver.greet(request);
        let gpus = checks::look(self.driver, request.holder())?;
        Ok(&gpus - &self.model.gpus_of(request.holder()))
    }

    fn refuse(&mut self, name: Name) -> Checked {
        let said = self.driver.process(name).stderr();
        let is_explained = said.contains("rungpu: ") && !said.contains("panicked");
        ensure!(is_explained, "a refusal says why", "{name} said: {said}");
        self.model.end(name);
        Ok(())
    }

    fn wrong_answer(&mut self, name: Name, news: News, verdict: &Verdict) -> Broken {
        let what = match news {
            News::Nothing => "has no answer",
            News::Started => "was served",
            News::Failed => "has failed",
        };
        let said = self.driver.process(name).stderr();
        let detail = format!("{name} {what}, but the rules say {verdict:?}. It said: {said}");
        Broken { rule: ANSWERS, detail }
    }

    /// An error is what has yet to happen.
    fn status_at_rest(&mut self) -> Result<Value, Broken> {
        for name in self.ended() {
            let was_running = self.before.is_running(name);
            let process = self.driver.process(name);
            let has_ended = if was_running {
                process.is_gone()
            } else {
                // An `attach` may have been served, and begun its command, as its container ended.
                process.stop();
                process.has_exited()
            };
            ensure!(has_ended, "what a rule ends has ended", "{name} goes on");
        }
        for waiter in &self.model.queue {
            let name = waiter.request.name;
            let verdict = self.model.verdict(name);
            ensure!(verdict == Verdict::Wait, ANSWERS, "{name} waits on, in place of {verdict:?}");
        }
        ensure!(process::all_sleep(), "nothing keeps a processor busy", "some process does");
        let status = report("status")?;
        checks::queue(&self.model, &status)?;
        checks::leases(&self.model, self.driver, &status)?;
        Ok(status)
    }

    /// What the test has started, and the model no longer has.
    fn ended(&self) -> Vec<Name> {
        let names = self.driver.processes.keys().copied();
        names
            .filter(|name| !self.model.is_running(*name) && !self.model.is_waiting(*name))
            .collect()
    }
}

/// Looks often at first, and less often the longer it takes.
struct Waiting {
    began: Instant,
    patience: Duration,
}

impl Waiting {
    fn new(patience: Duration) -> Self {
        Self { began: Instant::now(), patience }
    }

    fn is_over(&self) -> bool {
        self.began.elapsed() > self.patience
    }

    fn is_long(&self) -> bool {
        self.began.elapsed() > Duration::from_secs(1)
    }

    fn pause(&self) {
        std::thread::sleep((self.began.elapsed() / 8).max(Duration::from_millis(3)));
    }
}
