"""Result tables, HTML reports, plots, rating sheets and the status of a run or sweep."""
