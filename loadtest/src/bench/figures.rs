//! The comparison's results, as a table and as a chart.

use comfy_table::presets::ASCII_MARKDOWN;
use comfy_table::{CellAlignment, Table};
use maud::html;

use crate::verdict;

pub const PLAIN: usize = 0;
const RELAY: usize = 1;
pub const MONGOS: usize = 2;
pub const SHARDGATE: usize = 3;
pub const CONTENDERS: usize = 4;

pub struct Row {
    name: &'static str,
    unit: &'static str,
    limit: Limit,
    /// Each contender's rounds.
    values: [Vec<f64>; CONTENDERS],
}

/// The most that shardgate's figure may be.
#[derive(Clone, Copy)]
pub enum Limit {
    /// A share of mongos's figure.
    Share(f64),
    /// A figure in the row's unit.
    Figure(f64),
    None,
}

impl Row {
    pub fn new(name: &'static str, unit: &'static str, limit: Limit) -> Self {
        Row { name, unit, limit, values: Default::default() }
    }

    pub fn add(&mut self, contender: usize, value: f64) {
        self.values[contender].push(value);
    }

    pub fn is_met(&self) -> bool {
        match self.limit {
            Limit::Share(most) => self.share(SHARDGATE).is_some_and(|share| share <= most),
            Limit::Figure(most) => median(&self.values[SHARDGATE]).is_some_and(|figure| figure <= most),
            Limit::None => true,
        }
    }

    fn limit_as_share(&self) -> Option<f64> {
        match self.limit {
            Limit::Share(most) => Some(most),
            Limit::Figure(most) => Some(most / median(&self.values[MONGOS])?),
            Limit::None => None,
        }
    }

    fn share(&self, contender: usize) -> Option<f64> {
        Some(median(&self.values[contender])? / median(&self.values[MONGOS])?)
    }

    fn cell(&self, contender: usize) -> String {
        let values = &self.values[contender];
        let Some(middle) = median(values) else { return String::new() };
        let (least, most) =
            values.iter().fold((middle, middle), |(least, most), value| (value.min(least), value.max(most)));
        let range =
            if values.len() > 1 { format!(" ({}-{})", rounded(least), rounded(most)) } else { String::new() };
        format!("{}{range}", rounded(middle))
    }
}

pub fn median(values: &[f64]) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    Some(f64::midpoint(*sorted.get(sorted.len() / 2)?, sorted[(sorted.len() - 1) / 2]))
}

pub fn rounded(value: f64) -> String {
    format!("{value:.0$}", usize::from(value < 99.95))
}

pub fn markdown<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Table {
    let mut table = Table::new();
    table.load_style(ASCII_MARKDOWN).set_header(header).add_rows(rows);
    table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table
}

pub fn table(rows: &[Row]) -> Table {
    let cells = |row: &Row| {
        let [plain, relay, mongos, ours] =
            [PLAIN, RELAY, MONGOS, SHARDGATE].map(|contender| row.cell(contender));
        let share = format!("{:.2}", row.share(SHARDGATE).unwrap_or(f64::NAN));
        let limit = match row.limit {
            Limit::Share(most) => format!("{most:.2} {}", verdict(row.is_met())),
            Limit::Figure(most) => format!("{most} {} {}", row.unit, verdict(row.is_met())),
            Limit::None => String::new(),
        };
        [format!("{}, {}", row.name, row.unit), plain, relay, mongos, ours, share, limit]
    };
    markdown(
        ["Work", "Plain set", "Relay", "mongos", "shardgate", "Of mongos", "Limit"],
        rows.iter().map(cells),
    )
}

/// Bars for the shares of mongos's figures.
pub fn chart(rows: &[Row]) -> String {
    let most = rows.iter().filter_map(|row| row.share(SHARDGATE)).fold(1.0, f64::max);
    let (x, height) = (|share: f64| (280.0 + 400.0 * share / most).round(), 50 + 36 * rows.len());
    let legend = [
        (280, "#0072b2", "shardgate"),
        (380, "#e69f00", "blind relay"),
        (485, "#d9d9d9", "mongos"),
        (570, "#222", "limit"),
    ];
    let svg = html! { svg xmlns="http://www.w3.org/2000/svg" viewBox={ "0 0 730 " (height) } font-family="sans-serif" font-size="13" fill="#222" {
        title { "shardgate's figures as shares of mongos's; shorter is better" }
        rect width="100%" height="100%" fill="#fff" {}
        text x="270" y="24" text-anchor="end" font-weight="bold" { "Share of mongos (shorter is better)" }
        @for (left, colour, name) in legend {
            rect x=(left) y="13" width=(if name == "limit" { 2 } else { 12 }) height="12" fill=(colour) {}
            text x=(left + 17) y="24" { (name) }
        }
        @for (row, top) in rows.iter().zip((42..).step_by(36)) {
            @let ours = row.share(SHARDGATE).unwrap_or(0.0);
            text x="270" y=(top + 18) text-anchor="end" { (row.name) }
            rect x=(x(0.0)) y=(top) width=(x(1.0) - x(0.0)) height="27" fill="#d9d9d9" {}
            rect x=(x(0.0)) y=(top) width=(x(ours) - x(0.0)) height="19" fill="#0072b2" {}
            @if let Some(relay) = row.share(RELAY) { rect x=(x(0.0)) y=(top + 20) width=(x(relay.max(0.0)) - x(0.0)) height="7" fill="#e69f00" {} }
            @if let Some(limit) = row.limit_as_share() { rect x=(x(limit) - 1.0) y=(top - 2) width="2" height="31" {} }
            text x="690" y=(top + 18) font-weight="bold" { (format!("{ours:.2}")) }
        }
    } };
    svg.into_string() + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_judged_by_its_medians() {
        let mut row = Row::new("Work", "us", Limit::Share(0.25));
        assert!(!row.is_met());
        [100.0, 300.0, 200.0].into_iter().for_each(|value| row.add(MONGOS, value));
        [90.0, 40.0, 10.0, 50.0].into_iter().for_each(|value| row.add(SHARDGATE, value));
        assert_eq!((row.cell(SHARDGATE).as_str(), row.is_met()), ("45.0 (10.0-90.0)", true));
        row.add(MONGOS, 20.0);
        assert!(table(&[row]).to_string().contains("0.30 | 0.25 MISSED"));
    }

    #[test]
    fn a_limit_on_the_figure_holds_whatever_mongos_takes() {
        let mut row = Row::new("Delay", "ms", Limit::Figure(100.0));
        row.add(MONGOS, 5000.0);
        row.add(SHARDGATE, 90.0);
        assert!(row.is_met());
        row.add(SHARDGATE, 130.0);
        assert!(table(&[row]).to_string().contains("0.02 | 100 ms MISSED"));
    }
}
