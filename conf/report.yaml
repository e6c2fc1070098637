# Compare every job under a folder, in one HTML page, with tables and figures for a paper.
#
# Writes report.html, results.csv, results_summary.csv and .tex, and report_figures/ in `out`, by
# default a new folder under ./outputs.
#
# Examples:
#   bcdl report
#   bcdl report runs=outputs/methods out=comparison
defaults: [schema, _self_]
