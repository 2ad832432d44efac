"""The parts of sampling that all back ends share: penalties, noise and grammar masks."""
