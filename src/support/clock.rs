//! The time that leases are measured in.

use std::ops::Add;
use std::time::Duration;

use futures_util::FutureExt;
use rustix::time::{ClockId, clock_gettime};

/// A reading of a clock that keeps counting while the machine is suspended, as `Instant` doesn't
/// on Linux. State machines take it as an argument, so that tests can supply their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(Duration);

impl Moment {
    pub fn now() -> Self {
        #[cfg(target_os = "linux")]
        let time = clock_gettime(ClockId::Boottime);
        #[cfg(not(target_os = "linux"))]
        let time = clock_gettime(ClockId::Monotonic);
        Moment(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    pub fn since(self, earlier: Moment) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<Duration> for Moment {
    type Output = Moment;

    fn add(self, duration: Duration) -> Moment {
        Moment(self.0 + duration)
    }
}

/// The time as the drivers of leases, barriers and jobs see it. The simulator supplies its own.
pub trait Clock {
    fn now(&self) -> Moment;

    async fn sleep(&self, duration: Duration);

    /// Gives `None` if `wait` hasn't ended within `limit`.
    async fn timeout<F: Future>(&self, limit: Duration, wait: F) -> Option<F::Output>;
}

pub struct SystemClock;

impl Clock for SystemClock {
    #[inline]
    fn now(&self) -> Moment {
        Moment::now()
    }

    fn sleep(&self, duration: Duration) -> impl Future<Output = ()> {
        tokio::time::sleep(duration)
    }

    fn timeout<F: Future>(&self, limit: Duration, wait: F) -> impl Future<Output = Option<F::Output>> {
        tokio::time::timeout(limit, wait).map(Result::ok)
    }
}
