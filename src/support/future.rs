//! Keeps large futures off the stack, and their code out of their callers'.

use futures_util::future::BoxFuture;

/// Like `Box::pin`, which would build the future on the stack, copy all its kilobytes from there, and
/// inline its code among that of requests which never run it.
#[inline(never)]
pub fn boxed<'a, F: Future + Send + 'a>(start: impl FnOnce() -> F) -> BoxFuture<'a, F::Output> {
    // With the allocation first, the compiler writes only the future's arguments, in place.
    Box::<F>::into_pin(Box::write(Box::new_uninit(), start()))
}
