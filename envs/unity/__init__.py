"""Unity ML-Agents games. A bridge process stands between each game and the vector env. docs/unity.md has the rules."""
