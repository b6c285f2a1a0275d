"""The load generator and trace readers behind `pdctl bench`. Internal."""
