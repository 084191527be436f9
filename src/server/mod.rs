//! Serves clients: connections, logins, commands, cursors, change streams and the HTTP port.

pub mod admin;
pub mod authorization;
pub mod cursor;
pub mod execute;
pub mod frontend;
pub mod proxy;
pub mod watch;
pub mod web;
