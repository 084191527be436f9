//! Keeps large futures off the stack, and their code out of their callers'.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;

/// Like `Box::pin`, which would build the future on the stack, copy all its kilobytes from there, and
/// inline its code among that of requests which never run it.
#[inline(never)]
pub fn boxed<'a, F: Future + Send + 'a>(start: impl FnOnce() -> F) -> BoxFuture<'a, F::Output> {
    // With the allocation first, the compiler writes only the future's arguments, in place.
    Box::<F>::into_pin(Box::write(Box::new_uninit(), start()))
}

/// Like [`boxed`], for generic code, which can't know whether its future is `Send`.
#[inline(never)]
pub fn outlined<F: Future>(start: impl FnOnce() -> F) -> Outlined<F> {
    Outlined(Box::into_pin(Box::write(Box::new_uninit(), start())))
}

pub struct Outlined<F>(Pin<Box<F>>);

impl<F: Future> Future for Outlined<F> {
    type Output = F::Output;

    #[inline(never)]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        self.0.as_mut().poll(context)
    }
}
