"""The options of a request, and the presets and deploy configs that give them defaults."""
