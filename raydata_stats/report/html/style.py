"""The report's style sheet. Drawings take their colours from it, so they follow the light or dark theme."""

STYLE = """
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1b2230; --soft: #626c7d;
  --line: #e0e4ea; --bad: #c9402b; --good: #17805a; --tint: #fdf0ed; --tip: #ecf7f2;
  --working: #2f6fdb; --starved: #f0b350; --blocked: #ccd3dd; --hand-off: #9760d0;
  --line0: #2f6fdb; --line1: #e08a1e; --line2: #17a078; --line3: #9760d0; --line4: #d9559a;
  --line5: #7f8a9b; }
@media (prefers-color-scheme: dark) { :root { --page: #11151c; --card: #1a202a; --ink: #e6eaf1;
  --soft: #98a3b5; --line: #2d3644; --bad: #ff8570; --good: #4fcf9f; --tint: #33231f; --tip: #172d27;
  --working: #5b95f5; --line0: #5b95f5; --starved: #c9923a; --blocked: #414c5e; } }
* { box-sizing: border-box; }
body { margin: 0; background: var(--page); color: var(--ink); font: 15px/1.5 system-ui, sans-serif; }
main { max-width: 1080px; margin: 0 auto; padding: 24px 20px 48px; overflow-wrap: anywhere; }
h1 { font-size: 22px; margin: 0; }
h1 small, .hint, .legend, .tile span { color: var(--soft); font-size: 13px; font-weight: 400; }
h1 small { margin-left: 10px; }
h1.loader { margin-top: 34px; }
h2 { font-size: 24px; line-height: 1.25; margin: 0 0 8px; }
h3 { font-size: 16px; margin: 0 0 2px; }
p { margin: 4px 0; }
section { background: var(--card); border: 1px solid var(--line); border-radius: 10px; margin-top: 14px;
  padding: 18px 22px; min-width: 0; }
.verdict { border-left: 5px solid var(--soft); margin-top: 20px; }
.verdict.bound { border-left-color: var(--bad); }
.verdict.free { border-left-color: var(--good); }
.tag { color: var(--soft); font-weight: 600; margin: 0; }
.advice { background: var(--tip); border-radius: 8px; display: flex; align-items: center; gap: 14px;
  margin-top: 8px; padding: 8px 14px; }
.advice b { color: var(--good); flex: none; font-size: 20px; min-width: 48px; }
.note { border-left: 3px solid var(--starved); margin-top: 8px; padding-left: 10px; }
.tiles { display: flex; flex-wrap: wrap; gap: 8px 44px; margin: 16px 0 12px; }
.tile b { display: block; font-size: 22px; line-height: 1.2; }
.bar { display: flex; gap: 1px; height: 12px; border-radius: 6px; overflow: hidden; }
.legend { display: flex; flex-wrap: wrap; gap: 0 16px; margin: 6px 0; }
.legend i { border-radius: 3px; display: inline-block; height: 10px; margin-right: 6px; width: 10px; }
.charts { display: grid; gap: 0 14px;
  grid-template-columns: repeat(auto-fit, minmax(min(360px, 100%), 1fr)); }
.charts svg { max-height: 240px; }
.stack { font: 13px ui-monospace, monospace; margin: 0 0 0 18px; }
.origin { margin: 10px 22px 0; }
.row { align-items: center; border-top: 1px solid var(--line); display: grid; gap: 16px; padding: 7px 0;
  grid-template-columns: minmax(0, 5fr) minmax(0, 5fr) minmax(0, 2fr); }
.row code { display: block; font: 13px ui-monospace, monospace; margin: 2px 0; }
.row small { color: var(--soft); display: block; }
.row > :last-child { font-variant-numeric: tabular-nums; text-align: right; }
.lengths { display: grid; gap: 3px; }
.lengths div { border-radius: 2px; height: 12px; }
.wide { overflow-x: auto; }
.wide svg { min-width: 760px; }
svg { display: block; width: 100%; }
svg text { fill: var(--ink); font-size: 14px; }
svg .soft { fill: var(--soft); font-size: 12px; }
svg .slowest { fill: var(--bad); font-weight: 700; }
svg .grid { stroke: var(--line); }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; width: 100%; }
th, td { border-bottom: 1px solid var(--line); padding: 6px 5px; text-align: right; white-space: nowrap; }
th:first-child { min-width: 11em; }
th { color: var(--soft); font-weight: 600; }
tbody tr:last-child td { border-bottom: 0; }
"""
