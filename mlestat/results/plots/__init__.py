"""Plots of results, with Matplotlib. Results import these modules, so a result is typed as Any here."""
