//! Lines over time, as SVG.

use maud::{Markup, html};

/// Okabe and Ito's, which the colour-blind can tell apart.
const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888888"];
const LEFT: f64 = 52.0;
const RIGHT: f64 = 540.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 200.0;

pub struct Line {
    pub name: String,
    /// One for each second. `None` leaves a gap.
    pub values: Vec<Option<f64>>,
    /// What happened, and from when until when.
    pub events: Vec<(String, f64, f64)>,
}

pub fn chart(title: &str, lines: &[Line]) -> Markup {
    let seconds = lines.iter().map(|line| line.values.len()).max().unwrap_or(0).max(1) as f64;
    let most =
        lines.iter().flat_map(|line| line.values.iter().flatten()).fold(0.001, |most, value| value.max(most));
    let (step, time_step) = (round_step(most / 5.0), round_step(seconds / 8.0).max(1.0));
    let steps = (most / step).ceil();
    let x = |second: f64| LEFT + (RIGHT - LEFT) * second.min(seconds) / seconds;
    let y = |value: f64| BOTTOM - (BOTTOM - TOP) * value / (steps * step);
    let path = |line: &Line| {
        let point = |(at, value): (usize, &Option<f64>)| {
            let place = format!("{:.1},{:.1}", x(at as f64 + 0.5), y((*value)?));
            // With a round cap, a point between two gaps still shows.
            Some(if at == 0 || line.values[at - 1].is_none() {
                format!("M{place}h0")
            } else {
                format!("L{place}")
            })
        };
        line.values.iter().enumerate().filter_map(point).collect::<String>()
    };
    let coloured = || lines.iter().zip(COLOURS.iter().cycle());
    let decimals = (-step.log10().floor()).max(0.0) as usize;
    html! { figure {
        figcaption { (title) }
        svg viewBox="0 0 560 225" role="img" aria-label=(title) {
            @for value in (0..=steps as u32).map(|at| f64::from(at) * step) {
                line x1=(LEFT) x2=(RIGHT) y1=(y(value)) y2=(y(value)) stroke="#8884" {}
                text x=(LEFT - 6.0) y=(y(value) + 4.0) text-anchor="end" { (format!("{value:.decimals$}")) }
            }
            @for second in (0..=(seconds / time_step) as u32).map(|at| f64::from(at) * time_step) {
                text x=(x(second)) y=(BOTTOM + 18.0) text-anchor="middle" { (second) " s" }
            }
            @for (line, colour) in coloured() {
                @for (what, from, until) in &line.events {
                    rect x=(x(*from)) y=(TOP) width=((x(*until) - x(*from)).max(2.0)) height=(BOTTOM - TOP) fill=(colour) opacity="0.15" {
                        title { (what) " on " (line.name) }
                    }
                }
                path d=(path(line)) fill="none" stroke=(colour) stroke-width="2" stroke-linecap="round" stroke-linejoin="round" {}
            }
        }
        div.legend {
            @for (line, colour) in coloured() { span { i style={ "background:" (colour) } {} (line.name) } }
            @if lines.iter().any(|line| !line.events.is_empty()) { span { "Shaded: events" } }
        }
    } }
}

/// The least of 1, 2 and 5 times a power of ten that is at least this.
fn round_step(least: f64) -> f64 {
    let power = 10_f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0]
        .map(|factor| factor * power)
        .into_iter()
        .find(|step| *step >= least)
        .unwrap_or(10.0 * power)
}
