//! Runs tasks on one thread in virtual time, in an order that only the seed decides.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};

use crate::support::clock::{Clock, Moment};

/// True time in microseconds, which only the model and the checks may read.
pub type Time = u64;
pub const MILLISECOND: Time = 1000;
pub const SECOND: Time = 1000 * MILLISECOND;

pub type TaskId = usize;

pub struct Executor {
    now: Cell<Time>,
    random: RefCell<SmallRng>,
    /// The next one is last.
    events: RefCell<Vec<(Time, Event)>>,
    tasks: RefCell<Vec<Option<Task>>>,
    current: Cell<TaskId>,
    woken: Arc<Mutex<Vec<TaskId>>>,
}

enum Event {
    Poll(TaskId),
    Run(Box<dyn FnOnce()>),
}

type Body = Pin<Box<dyn Future<Output = ()>>>;

struct Task {
    process: Rc<Process>,
    /// Taken out while it is polled.
    body: Option<(Body, Waker)>,
}

/// Tasks that share a clock, and are paused and killed together.
pub struct Process {
    executor: Rc<Executor>,
    /// Thousandths of true time.
    rate: u64,
    offset: Time,
    is_paused: Cell<bool>,
    is_dead: Cell<bool>,
    /// The tasks that wanted to run during the pause.
    deferred: RefCell<Vec<TaskId>>,
}

/// The clock that the production code reads when it runs in a process.
pub struct ProcessClock(pub Rc<Process>);

/// Wakes its task at a time, unless dropped before.
pub struct Alarm<'a> {
    executor: &'a Executor,
    time: Time,
    task: TaskId,
}

struct TaskWaker(TaskId, Arc<Mutex<Vec<TaskId>>>);

impl Executor {
    pub fn new(seed: u64) -> Rc<Self> {
        Rc::new(Executor {
            now: Cell::new(0),
            random: RefCell::new(SmallRng::seed_from_u64(seed)),
            events: RefCell::default(),
            tasks: RefCell::default(),
            current: Cell::new(0),
            woken: Arc::default(),
        })
    }

    pub fn now(&self) -> Time {
        self.now.get()
    }

    pub fn roll(&self, range: Range<u64>) -> u64 {
        range.start + self.random.borrow_mut().next_u64() % (range.end - range.start)
    }

    pub fn chance(&self, percent: u64) -> bool {
        self.roll(0..100) < percent
    }

    pub fn pick<'a, T>(&self, choices: &'a [T]) -> &'a T {
        &choices[self.roll(0..choices.len() as u64) as usize]
    }

    pub fn at(&self, time: Time, run: impl FnOnce() + 'static) {
        self.schedule(time, Event::Run(Box::new(run)));
    }

    pub fn current(&self) -> TaskId {
        self.current.get()
    }

    pub fn wake_at(&self, time: Time, task: TaskId) {
        self.schedule(time, Event::Poll(task));
    }

    pub fn alarm(&self, time: Time) -> Alarm<'_> {
        self.wake_at(time, self.current());
        Alarm { executor: self, time, task: self.current() }
    }

    pub async fn sleep(&self, span: Time) {
        let alarm = self.alarm(self.now() + span);
        poll_fn(|_| if self.now() >= alarm.time { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    pub fn is_running(&self, task: TaskId) -> bool {
        self.tasks.borrow()[task].is_some()
    }

    pub fn abort(&self, task: TaskId) {
        let aborted = self.tasks.borrow_mut()[task].take();
        drop(aborted);
    }

    /// Runs until `task` has ended.
    pub fn run(&self, task: TaskId) {
        while self.is_running(task) {
            let (time, event) = self.events.borrow_mut().pop().expect("every task waits for another");
            self.now.set(time);
            match event {
                Event::Poll(task) => self.poll(task),
                Event::Run(run) => run(),
            }
            let mut woken = self.woken.lock();
            if !woken.is_empty() {
                // Tokio's channels wake their waiters in a random order of their own.
                woken.sort_unstable();
                woken.dedup();
                woken.drain(..).for_each(|task| self.wake_soon(task));
            }
        }
    }

    /// Tasks and events refer back to the executor, and so must be dropped by hand.
    pub fn clear(&self) {
        // A task may start another as it is dropped, so the count is read anew each time.
        (0..).take_while(|&task| task < self.tasks.borrow().len()).for_each(|task| self.abort(task));
        drop(self.events.take());
    }

    fn wake_soon(&self, task: TaskId) {
        self.wake_at(self.now() + self.roll(0..200), task);
    }

    fn schedule(&self, time: Time, event: Event) {
        let (time, mut events) = (time.max(self.now()), self.events.borrow_mut());
        let index = events.partition_point(|event| event.0 > time);
        events.insert(index, (time, event));
    }

    fn poll(&self, id: TaskId) {
        let body = match &mut self.tasks.borrow_mut()[id] {
            Some(task) if task.process.is_paused.get() => return task.process.deferred.borrow_mut().push(id),
            Some(task) => task.body.take(),
            None => None,
        };
        let Some((mut future, waker)) = body else { return };
        self.current.set(id);
        if future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
            self.abort(id);
        } else if let Some(task) = &mut self.tasks.borrow_mut()[id] {
            task.body = Some((future, waker));
        }
    }
}

impl Process {
    /// Clocks run at rates up to 10% apart, and show unrelated times.
    pub fn new(executor: &Rc<Executor>) -> Rc<Self> {
        Rc::new(Process {
            rate: *executor.pick(&[1000, 1100, executor.roll(1000..1101)]),
            offset: executor.roll(SECOND..1000 * SECOND),
            executor: executor.clone(),
            is_paused: Cell::new(false),
            is_dead: Cell::new(false),
            deferred: RefCell::default(),
        })
    }

    pub fn now(&self) -> Moment {
        Moment::default() + Duration::from_micros(self.offset + self.executor.now() * self.rate / 1000)
    }

    /// The true time that passes while this clock counts `duration`.
    pub fn span(&self, duration: Duration) -> Time {
        (duration.as_micros() as u64 * 1000).div_ceil(self.rate)
    }

    pub fn sleep(&self, duration: Duration) -> impl Future<Output = ()> {
        self.executor.sleep(self.span(duration))
    }

    pub async fn timeout<T>(&self, limit: Duration, wait: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            result = wait => Some(result),
            () = self.sleep(limit) => None,
        }
    }

    pub fn spawn(self: &Rc<Self>, future: impl Future<Output = ()> + 'static) -> TaskId {
        let executor = &self.executor;
        let id = executor.tasks.borrow().len();
        let waker = Arc::new(TaskWaker(id, executor.woken.clone())).into();
        let task = Task { process: self.clone(), body: Some((Box::pin(future), waker)) };
        let task = self.is_alive().then_some(task);
        executor.tasks.borrow_mut().push(task);
        executor.wake_soon(id);
        id
    }

    /// Stops the running task here if its process has just been paused or killed.
    pub fn gap(&self) -> impl Future<Output = ()> {
        poll_fn(|_| {
            if !self.is_awake() {
                self.deferred.borrow_mut().push(self.executor.current());
                return Poll::Pending;
            }
            Poll::Ready(())
        })
    }

    pub fn is_alive(&self) -> bool {
        !self.is_dead.get()
    }

    pub fn is_awake(&self) -> bool {
        self.is_alive() && !self.is_paused.get()
    }

    /// Gives false if the process was paused already.
    pub fn pause(&self) -> bool {
        !self.is_paused.replace(true)
    }

    pub fn resume(&self) {
        self.is_paused.set(false);
        self.deferred.take().into_iter().for_each(|task| self.executor.wake_soon(task));
    }

    pub fn kill(self: &Rc<Self>) {
        self.is_dead.set(true);
        let is_ours = |task: &Option<Task>| task.as_ref().is_some_and(|task| Rc::ptr_eq(&task.process, self));
        let ours: Vec<bool> = self.executor.tasks.borrow().iter().map(is_ours).collect();
        (0..ours.len()).filter(|&task| ours[task]).for_each(|task| self.executor.abort(task));
    }
}

impl Clock for ProcessClock {
    fn now(&self) -> Moment {
        self.0.now()
    }

    /// Tokio's timers count whole milliseconds, so no sleep is shorter than one.
    fn sleep(&self, duration: Duration) -> impl Future<Output = ()> {
        self.0.sleep(duration.max(Duration::from_millis(1)))
    }

    fn timeout<F: Future>(&self, limit: Duration, wait: F) -> impl Future<Output = Option<F::Output>> {
        self.0.timeout(limit, wait)
    }
}

impl Drop for Alarm<'_> {
    fn drop(&mut self) {
        if self.time > self.executor.now() {
            let mut events = self.executor.events.borrow_mut();
            let first = events.partition_point(|event| event.0 > self.time);
            let is_ours = |event: &(Time, Event)| matches!(event.1, Event::Poll(task) if task == self.task);
            if let Some(index) = events[first..].iter().position(is_ours) {
                events.remove(first + index);
            }
        }
    }
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.1.lock().push(self.0);
    }
}
