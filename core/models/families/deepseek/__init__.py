"""DeepSeek V3 and the families that took over its experts or its attention."""
